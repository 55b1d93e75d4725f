// Arithmetic on sizes, as payloads store it: a number, a symbol's name, or [operator, operands...].
#pragma once

#include <map>

#include "core/arithmetic.h"
#include "core/document.h"

namespace pomona {

using Sizes = std::map<std::string, int64_t>;  // The value of each symbol.

class Expression {
 public:
  explicit Expression(const Node& node);

  bool is_number() const { return std::holds_alternative<Number>(head_); }
  Number evaluate(const Sizes& sizes) const;
  int64_t size(const Sizes& sizes) const { return integer(evaluate(sizes)); }

 private:
  std::variant<Number, std::string, const ScalarOperator*> head_;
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
