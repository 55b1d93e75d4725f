#include "generation/constraints/answer_grammar.h"

#include "core/error.h"
#include "core/values.h"
#include "generation/constraints/patterns.h"
#include "generation/constraints/schema_grammar.h"
#include "generation/text/tool_calls.h"

namespace pomona::generation {
namespace {

class Builder {
 public:
  Builder(const Options& options, const StoredTokenizer& stored) : options_(options), format_(stored.tool_format) {
    for (const auto& [text, section] : stored.markers)
      (section == Section::kText ? closers_ : openers_).push_back(text);
  }

  std::string from_start(Reasoning reasoning, bool may_start_with_space) {
    if (reasoning == Reasoning::kNone) openers_.clear(), closers_.clear();
    Expression root = answer();
    const bool may_reason = reasoning == Reasoning::kPossible && !openers_.empty();
    if (reasoning == Reasoning::kOpen) return grammar_.ebnf(rest_of_reasoning() + root);
    if (may_reason) {
      const Expression block = one_of(openers_) + rest_of_reasoning();
      root = (openers_.size() > 1 ? grammar_.zero_or_more(block) : grammar_.optional(block)) + root;
    }
    return grammar_.ebnf(may_start_with_space && !options_.regex ? grammar_.optional(literal(" ")) + root : root);
  }

  std::string from_marker(const std::string& marker) {
    return grammar_.ebnf(literal(marker) + rest_of_reasoning() + answer());
  }

 private:
  Expression one_of(const std::vector<std::string>& texts) {
    const Expression rule = grammar_.add_rule();
    for (const std::string& text : texts) grammar_.allow(rule, literal(text));
    return rule;
  }

  Expression rest_of_reasoning() {
    std::vector<std::string> markers = closers_;
    markers.insert(markers.end(), openers_.begin(), openers_.end());
    return grammar_.free_text(markers) + one_of(closers_) + repeated({R"([\n])"}, 0, 2);
  }

  // For each form, all that follows its trigger. There are none if no tool may be called.
  std::vector<Expression> calls() {
    const std::vector<Tool> tools = callable_tools(options_);
    if (tools.empty()) return {};
    std::vector<Expression> arguments, all;
    for (const Tool& tool : tools) {
      arguments.push_back(
          add_schema(grammar_, tool.parameters, format_.syntax, "The schema of the tool " + written(tool.name)));
    }
    const bool is_named = options_.tool_choice != "auto" && options_.tool_choice != "required";
    for (const CallForm& form : format_.forms) {
      const Expression call = grammar_.add_rule();
      for (size_t i = 0; i < tools.size(); ++i)
        grammar_.allow(call, literal(tools[i].name + form.middle) + arguments[i]);
      const Expression more =
          is_named || form.separator.empty() ? literal("") : grammar_.zero_or_more(literal(form.separator) + call);
      all.push_back(grammar_.one_of({literal(form.opening) + call + more + literal(form.closing)}));
    }
    return all;
  }

  // Free text, in which a trigger starts calls. With no `calls` it cannot hold a trigger.
  Expression text(const std::vector<Expression>& calls) {
    std::vector<std::string> excluded = openers_;
    std::vector<std::pair<std::string, Expression>> triggers;
    std::string starts;
    bool has_bare_form = false;
    for (size_t i = 0; i < format_.forms.size(); ++i) {
      const CallForm& form = format_.forms[i];
      starts += message("\\x", std::hex, int((form.trigger + form.opening)[0]));
      has_bare_form |= form.trigger.empty();
      if (form.trigger.empty()) continue;
      calls.empty() ? excluded.push_back(form.trigger) : void(triggers.emplace_back(form.trigger, calls[i]));
    }
    const Expression free = grammar_.free_text(excluded, triggers);
    if (!has_bare_form) return free;
    // Only its first character tells such a call from text.
    return grammar_.optional(Expression{"[^" + starts + R"(\t\r\n ])"} + free);
  }

  Expression answer() {
    const std::vector<Expression> each_form = calls();
    std::vector<Expression> alternatives;
    for (size_t i = 0; i < each_form.size(); ++i)
      alternatives.push_back(literal(format_.forms[i].trigger) + each_form[i]);
    if (options_.tool_choice != "auto" && options_.tool_choice != "none") return grammar_.one_of(alternatives);
    // A format with several markers of text, as gpt-oss has, opens its answer with one.
    const Expression opening = closers_.size() > 1 ? grammar_.optional(one_of(closers_)) : literal("");
    if (options_.schema) {
      alternatives.push_back(opening + add_schema(grammar_, *options_.schema, {}, "The schema"));
    } else if (options_.regex) {
      alternatives.push_back(opening + grammar_.one_of({regex(checked_pattern(*options_.regex, "The regex"))}));
    } else {
      alternatives.push_back(text(each_form));
    }
    return grammar_.one_of(alternatives);
  }

  const Options& options_;
  const ToolFormat& format_;
  std::vector<std::string> openers_, closers_;
  Grammar grammar_;
};

}  // namespace

std::string answer_grammar(const Options& options, const StoredTokenizer& stored, Reasoning reasoning,
                           bool may_start_with_space) {
  return Builder(options, stored).from_start(reasoning, may_start_with_space);
}

std::string answer_grammar_from(const std::string& marker, const Options& options, const StoredTokenizer& stored) {
  return Builder(options, stored).from_marker(marker);
}

}  // namespace pomona::generation
