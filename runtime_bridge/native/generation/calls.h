// Calls a model's methods with token ids and floats, in turn with the other threads that use it.
#pragma once

#include <string>

#include "core/model.h"
#include "generation/tokens.h"

namespace pomona::generation {

bool has_method(const Model& model, const std::string& method);

// Dense copies. Floats are rounded to the dtype.
Array tensor_of(TokenSpan tokens, Shape shape);
Array tensor_of(std::span<const float> values, Shape shape, const std::string& dtype);

std::vector<float> floats_of(const Value& tensor);
Tokens tokens_of(const Value& tensor);
// All axes but the last become rows.
Matrix rows_of(const Value& tensor);

// Runs a method, and returns what `read` copies from its results.
template <typename Read>
auto call(Model& model, const std::string& method, std::vector<Value> inputs, Read read) {
  auto lock = model.lock();
  return read(model.run(method, std::move(inputs)));
}

Matrix call_for_rows(Model& model, const std::string& method, std::vector<Value> inputs);

// What a constant method returns as a tensor of bytes.
std::vector<uint8_t> constant_bytes(Model& model, const std::string& method);

}  // namespace pomona::generation
