// Arithmetic on sizes, as payloads store it: a number, a symbol's name, or [operator, operands...].
#pragma once

#include <map>

#include "core/arithmetic.h"
#include "core/document.h"

namespace pomona {

using Sizes = std::map<std::string, int64_t>;       // The value of each symbol.
using SymbolTable = std::map<std::string, size_t>;  // The index of each symbol, in the order of their first use.

// Adds the symbol if it is new.
inline size_t symbol_index(SymbolTable& table, const std::string& name) {
  return table.try_emplace(name, table.size()).first->second;
}

class Expression {
 public:
  // With a `table`, it can also be evaluated by index, which touches no string.
  explicit Expression(const Node& node, SymbolTable* table = nullptr);

  bool is_number() const { return std::holds_alternative<Number>(head_); }
  Number evaluate(const Sizes& sizes) const;
  Number evaluate_by_index(std::span<const Number> symbols) const;
  int64_t size(const Sizes& sizes) const { return integer(evaluate(sizes)); }

 private:
  struct Variable {
    std::string name;
    size_t index;
  };

  template <typename Lookup>
  Number evaluate_with(const Lookup& value_of) const;

  std::variant<Number, Variable, const ScalarOperator*> head_;
  std::vector<Expression> operands_;
};

std::vector<Expression> read_shape(const Node& node);
Shape evaluate(const std::vector<Expression>& shape, const Sizes& sizes);

// A condition on the symbols, with what to say if it does not hold.
struct Condition {
  Expression test;
  std::string message;

  static Condition read(const Node& node) { return {Expression(node["holds"]), node["message"].text()}; }

  // One that cannot be computed, as when it divides by zero, does not.
  bool holds(const Sizes& sizes) const;
};

}  // namespace pomona
