// A grammar, as it is put together, and its text in xgrammar's EBNF.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace pomona::generation {

// A sequence in EBNF. It matches something only if each rule that it refers to does.
struct Expression {
  std::string ebnf;
  std::vector<size_t> rules = {};
};

Expression operator+(Expression first, const Expression& second);

Expression literal(std::string_view text);
// `most` is empty for no limit. `item` is one rule or one character class.
Expression repeated(Expression item, size_t least, std::optional<size_t> most);

class Grammar {
 public:
  // A rule that matches nothing yet, so that it can refer to itself. `obstacle` says why, if it stays so.
  Expression add_rule(std::string obstacle = "");
  void allow(const Expression& rule, Expression alternative);

  Expression one_of(const std::vector<Expression>& alternatives);
  Expression optional(const Expression& item) { return one_of({item, literal("")}); }
  Expression zero_or_more(const Expression& item) { return optional(repeated(one_of({item}), 1, std::nullopt)); }

  // Any text that holds none of `excluded`. At a trigger it goes on with that trigger's rule, and then ends.
  Expression free_text(const std::vector<std::string>& excluded,
                       const std::vector<std::pair<std::string, Expression>>& triggers = {});

  // Why nothing matches the rule, if nothing does.
  std::optional<std::string> obstacle(const Expression& rule) const;

  // Without the alternatives that match nothing, in which an answer would be stuck.
  std::string ebnf(const Expression& root) const;

 private:
  struct Rule {
    std::vector<Expression> alternatives;
    std::string obstacle;
  };

  std::vector<bool> productive_rules() const;

  std::vector<Rule> rules_;
};

}  // namespace pomona::generation
