// What a method takes and returns, in a form that no host and no backend owns.
#pragma once

#include <executorch/runtime/core/evalue.h>

#include <memory>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace pomona {

using Shape = std::vector<int64_t>;

struct Dtype {
  const char* name;  // As torch spells it.
  executorch::aten::ScalarType type;
  size_t size;
};

const Dtype& dtype_called(std::string_view name);

struct Array {
  std::string dtype;
  Shape shape, strides;  // Both count elements.
  void* data = nullptr;
  std::shared_ptr<void> owner = nullptr;  // Null if the memory is borrowed.

  // Dense and unset. `order` lists the axes from the outermost in memory, and is by default that of the shape.
  static Array allocate(std::string dtype, Shape shape, std::span<const uint8_t> order = {});

  size_t count() const;
  size_t nbytes() const { return count() * dtype_called(dtype).size; }
  bool is_dense(std::span<const uint8_t> order = {}) const;
};

Shape dense_strides(const Shape& shape, std::span<const uint8_t> order = {});

// The shapes have to be equal, and the dtypes too unless both are integers. A source with no data is all zeros.
void copy(const Array& from, const Array& to);

// A dense copy.
Array converted(const Array& array, std::string dtype, std::span<const uint8_t> order = {});

using Value = std::variant<std::monostate, bool, int64_t, double, std::string, Array>;

// A tensor is borrowed.
Array array_of(const executorch::aten::Tensor& tensor);
Value value_of(const executorch::runtime::EValue& value);

// As Python's repr() writes them. An array is its dtype and shape.
std::string written(const Value& value);
std::string written(const Shape& shape);

// The texts that `text` makes of the items, with `separator` between them.
template <typename Items, typename Text>
std::string joined(const Items& items, std::string_view separator, Text text) {
  std::string all;
  bool is_first = true;
  for (const auto& item : items) all.append(std::exchange(is_first, false) ? "" : separator).append(text(item));
  return all;
}

}  // namespace pomona
