#include "generation/calls.h"

#include <cstring>

namespace pomona::generation {
namespace {

// Gives `visit` a pointer to the elements of a dense array of floats.
template <typename Visit>
auto with_elements(const Array& array, Visit visit) {
  if (array.dtype == "float32") return visit(static_cast<float*>(array.data));
  if (array.dtype == "float16") return visit(static_cast<executorch::aten::Half*>(array.data));
  if (array.dtype == "bfloat16") return visit(static_cast<executorch::aten::BFloat16*>(array.data));
  if (array.dtype == "float64") return visit(static_cast<double*>(array.data));
  fail("The model has a tensor of ", array.dtype, " where floats are expected.");
}

Array dense(const Value& tensor, const std::string& dtype = "") {
  const Array* array = std::get_if<Array>(&tensor);
  if (!array) fail("The model returns ", written(tensor), " where a tensor is expected.");
  const std::string& wanted = dtype.empty() ? array->dtype : dtype;
  return array->is_dense() && array->dtype == wanted ? *array : converted(*array, wanted);
}

}  // namespace

bool has_method(const Model& model, const std::string& method) { return std::ranges::count(model.methods(), method); }

Array tensor_of(TokenSpan tokens, Shape shape) {
  Array array = Array::allocate("int64", std::move(shape));
  std::ranges::copy(tokens, static_cast<Token*>(array.data));
  return array;
}

Array tensor_of(std::span<const float> values, Shape shape, const std::string& dtype) {
  Array array = Array::allocate(dtype, std::move(shape));
  with_elements(array, [&](auto* elements) { std::ranges::copy(values, elements); });
  return array;
}

std::vector<float> floats_of(const Value& tensor) {
  Array array = dense(tensor);
  return with_elements(array, [&](auto* elements) { return std::vector<float>(elements, elements + array.count()); });
}

Tokens tokens_of(const Value& tensor) {
  Array array = dense(tensor, "int64");
  auto* elements = static_cast<Token*>(array.data);
  return {elements, elements + array.count()};
}

Matrix rows_of(const Value& tensor) {
  std::vector<float> values = floats_of(tensor);
  const Shape& shape = std::get<Array>(tensor).shape;
  if (values.empty() || shape.empty()) fail("The model returns ", written(tensor), ", which has no rows.");
  return {std::move(values), size_t(shape.back())};
}

Matrix call_for_rows(Model& model, const std::string& method, std::vector<Value> inputs) {
  return call(model, method, std::move(inputs), [](const auto& results) { return rows_of(results.at(0)); });
}

std::vector<uint8_t> constant_bytes(Model& model, const std::string& method) {
  return call(model, method, {}, [](const auto& results) {
    Array array = dense(results.at(0));
    auto* bytes = static_cast<uint8_t*>(array.data);
    return std::vector<uint8_t>(bytes, bytes + array.nbytes());
  });
}

}  // namespace pomona::generation
