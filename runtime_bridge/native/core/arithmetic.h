// Sizes and other Python numbers, computed on the host. compile_specs/expressions.py has the same operators.
#pragma once

#include <cstdint>
#include <string>
#include <variant>

namespace pomona {

using Number = std::variant<int64_t, double>;

double real(Number number);
int64_t integer(Number number);  // Truncates.

// A unary operator ignores its second operand.
struct ScalarOperator {
  size_t operands;
  Number (*apply)(Number, Number);
};

const ScalarOperator& scalar_operator(const std::string& name);

}  // namespace pomona
