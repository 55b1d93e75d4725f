// What a method or a partition takes and returns, and the check of a call. compile_specs/signature.py writes it.
#pragma once

#include <optional>

#include "core/expression.h"

namespace pomona {

// An input or an output: a tensor, a number that may vary, or a constant.
struct Slot {
  std::string name, dtype;  // Only a tensor has a dtype.
  std::vector<Expression> shape = {};
  std::optional<Expression> number = {};
  Value constant = {};
};

// A dynamic size. Dimension `axis` of input `input` (with no axis, the input itself) is scale * size + offset.
struct Symbol {
  std::string name;
  size_t input;
  std::optional<size_t> axis;
  int64_t scale, offset, min, max;

  // The size that makes the dimension `actual`, if one in range does.
  std::optional<int64_t> solve(int64_t actual) const;
};

struct Signature {
  std::vector<Slot> inputs;
  std::vector<Slot> outputs;  // A method's are named by their places in eager's result, as in "states.0".
  std::vector<Symbol> symbols;
  std::vector<Condition> guards;
  std::vector<size_t> mutated_inputs;  // ExecuTorch returns these before the outputs.
  std::vector<size_t> optional_inputs;
  std::vector<std::pair<size_t, size_t>> tied_inputs;  // The method reads the second in place of the first.
  bool has_outside_state = false;                      // Whether it mutates a buffer that ExecuTorch holds.

  static Signature read(const Node& node, bool has_guards);
  static Signature from_bytes(Bytes data);

  // Checks the types, shapes and constants of a call, and returns the value of each symbol. It reads no element.
  Sizes bind(std::span<const Value> given) const;

  // The whole check of a method's call. An optional input that is None becomes zeros like the first.
  void admit(std::span<Value> given) const;
};

// Matches a call's arguments to a method's parameters, as Python does: first `positional` of them by position, and then
// one for each of the `keywords`. Gives each parameter's argument, which is none if an `optional` one was left out.
std::vector<std::optional<size_t>> match_arguments(const std::string& method,
                                                   const std::vector<std::string>& parameters,
                                                   const std::vector<std::string>& optional, size_t positional,
                                                   const std::vector<std::string>& keywords);

}  // namespace pomona
