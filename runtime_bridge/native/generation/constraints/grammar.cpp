#include "generation/constraints/grammar.h"

#include <algorithm>
#include <iomanip>
#include <utility>

#include "core/error.h"

namespace pomona::generation {
namespace {

constexpr size_t kMostRules = 10'000;

bool is_productive(const Expression& expression, const std::vector<bool>& productive) {
  return std::ranges::all_of(expression.rules, [&](size_t rule) { return productive[rule]; });
}

}  // namespace

Expression operator+(Expression first, const Expression& second) {
  first.ebnf += " " + second.ebnf;
  first.rules.insert(first.rules.end(), second.rules.begin(), second.rules.end());
  return first;
}

Expression literal(std::string_view text) {
  std::string quoted = "\"";
  for (unsigned char byte : text) {
    if (byte < ' ' || byte == '"' || byte == '\\') {
      quoted += message("\\u", std::hex, std::setw(4), std::setfill('0'), int(byte));
    } else {
      quoted += byte;
    }
  }
  return {quoted + '"'};
}

Expression repeated(Expression item, size_t least, std::optional<size_t> most) {
  if (most == 0u) return literal("");
  item.ebnf += message("{", least, ",", most ? std::to_string(*most) : "", "}");
  return item;
}

Expression Grammar::add_rule(std::string obstacle) {
  if (rules_.size() == kMostRules) fail("The schema is too large: its grammar has more than ", kMostRules, " rules.");
  rules_.push_back({{}, std::move(obstacle)});
  return {message("rule", rules_.size() - 1), {rules_.size() - 1}};
}

void Grammar::allow(const Expression& rule, Expression alternative) {
  rules_[rule.rules.at(0)].alternatives.push_back(std::move(alternative));
}

Expression Grammar::one_of(const std::vector<Expression>& alternatives) {
  const Expression rule = add_rule();
  for (const Expression& each : alternatives) allow(rule, each);
  return rule;
}

Expression Grammar::free_text(const std::vector<std::string>& excluded,
                              const std::vector<std::pair<std::string, Expression>>& triggers) {
  std::string macro = "TagDispatch(";
  for (const auto& [text, rule] : triggers) macro += message("(", literal(text).ebnf, ", ", rule.ebnf, "), ");
  macro += "loop_after_dispatch=false, excludes=(";
  for (const std::string& text : excluded) macro += literal(text).ebnf + ",";
  return one_of({{macro + "))"}});
}

std::vector<bool> Grammar::productive_rules() const {
  std::vector<bool> productive(rules_.size());
  auto holds = [&](const Expression& each) { return is_productive(each, productive); };
  for (bool has_grown = true; std::exchange(has_grown, false);) {
    auto visit = [&](size_t rule) {
      if (!productive[rule] && std::ranges::any_of(rules_[rule].alternatives, holds))
        productive[rule] = has_grown = true;
    };
    // Chains of rules run in both directions.
    for (size_t rule = 0; rule < rules_.size(); ++rule) visit(rule);
    for (size_t rule = rules_.size(); rule-- > 0;) visit(rule);
  }
  return productive;
}

std::optional<std::string> Grammar::obstacle(const Expression& start) const {
  std::vector<bool> is_settled = productive_rules();
  if (is_productive(start, is_settled)) return std::nullopt;
  for (std::vector<size_t> waiting = start.rules; !waiting.empty();) {
    const size_t rule = waiting.back();
    waiting.pop_back();
    if (is_settled[rule]) continue;
    is_settled[rule] = true;
    if (!rules_[rule].obstacle.empty()) return rules_[rule].obstacle;
    for (const Expression& each : rules_[rule].alternatives)
      waiting.insert(waiting.end(), each.rules.begin(), each.rules.end());
  }
  return "a $ref requires each value to hold another, without end";
}

std::string Grammar::ebnf(const Expression& root) const {
  const std::vector<bool> productive = productive_rules();
  std::string text = "root ::= " + root.ebnf + "\n";
  for (size_t rule = 0; rule < rules_.size(); ++rule) {
    std::string lead = message("rule", rule, " ::= ");
    for (const Expression& each : rules_[rule].alternatives) {
      if (is_productive(each, productive)) text += std::exchange(lead, " | ") + each.ebnf;
    }
    text += "\n";
  }
  return text;
}

}  // namespace pomona::generation
