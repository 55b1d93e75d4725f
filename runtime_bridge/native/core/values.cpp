#include "core/values.h"

#include <executorch/runtime/core/exec_aten/util/scalar_type_util.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstring>

#include "core/error.h"

namespace pomona {
namespace {

using executorch::aten::ScalarType;

constexpr Dtype kDtypes[] = {
    {"float32", ScalarType::Float, 4},
    {"int64", ScalarType::Long, 8},
    {"int32", ScalarType::Int, 4},
    {"float16", ScalarType::Half, 2},
    {"bfloat16", ScalarType::BFloat16, 2},
    {"bool", ScalarType::Bool, 1},
    {"float64", ScalarType::Double, 8},
    {"int16", ScalarType::Short, 2},
    {"int8", ScalarType::Char, 1},
    {"uint8", ScalarType::Byte, 1},
    {"uint16", ScalarType::UInt16, 2},
    {"uint32", ScalarType::UInt32, 4},
    {"uint64", ScalarType::UInt64, 8},
    {"complex64", ScalarType::ComplexFloat, 8},
    {"complex128", ScalarType::ComplexDouble, 16},
};

template <typename From, typename To>
void copy_axis(const Array& from, const Array& to, size_t axis, const From* source, To* target) {
  const bool is_scalar = to.shape.empty();
  const int64_t size = is_scalar ? 1 : to.shape[axis], step = is_scalar ? 1 : to.strides[axis];
  const int64_t source_step = is_scalar || !source ? 0 : from.strides[axis];
  if (axis + 1 < to.shape.size()) {
    for (int64_t i = 0; i < size; ++i) copy_axis(from, to, axis + 1, source + i * source_step, target + i * step);
  } else if (!source) {
    for (int64_t i = 0; i < size; ++i) target[i * step] = To{};
  } else if (step == 1 && source_step == 1) {
    std::copy_n(source, size, target);
  } else {
    for (int64_t i = 0; i < size; ++i) target[i * step] = To(source[i * source_step]);
  }
}

template <typename From, typename To = From>
void copy_as(const Array& from, const Array& to) {
  copy_axis(from, to, 0, static_cast<const From*>(from.data), static_cast<To*>(to.data));
}

void convert(const Array& from, const Array& to) {
  if (from.dtype == "int64" && to.dtype == "int32") return copy_as<int64_t, int32_t>(from, to);
  if (to.dtype == "int64") {
    if (from.dtype == "int32") return copy_as<int32_t, int64_t>(from, to);
    if (from.dtype == "int16") return copy_as<int16_t, int64_t>(from, to);
    if (from.dtype == "int8") return copy_as<int8_t, int64_t>(from, to);
    if (from.dtype == "uint8" || from.dtype == "bool") return copy_as<uint8_t, int64_t>(from, to);
  }
  fail("A tensor is ", from.dtype, " in place of ", to.dtype, ".");
}

std::string written_number(double number) {
  if (std::isnan(number)) return "nan";
  const bool is_plain = number == 0 || (std::abs(number) >= 1e-4 && std::abs(number) < 1e16);
  char digits[32];
  auto format = is_plain ? std::chars_format::fixed : std::chars_format::scientific;
  std::string text(digits, std::to_chars(digits, std::end(digits), number, format).ptr);
  return is_plain && text.find('.') == text.npos ? text + ".0" : text;
}

std::string written_text(const std::string& text) {
  const char quote = text.find('\'') != text.npos && text.find('"') == text.npos ? '"' : '\'';
  constexpr std::string_view kNamed = "\n\r\t", kDigits = "0123456789abcdef";
  std::string result(1, quote);
  for (unsigned char each : text) {
    if (each == quote || each == '\\') {
      result += {'\\', char(each)};
    } else if (size_t place = kNamed.find(each); place != kNamed.npos) {
      result += {'\\', "nrt"[place]};
    } else if (each < ' ' || each == 0x7f) {
      result += {'\\', 'x', kDigits[each / 16], kDigits[each % 16]};
    } else {
      result += char(each);
    }
  }
  return result + quote;
}

}  // namespace

const Dtype& dtype_called(std::string_view name) {
  for (const Dtype& each : kDtypes) {
    if (each.name == name) return each;
  }
  fail("A tensor is ", name, ", which ExecuTorch lacks.");
}

Shape dense_strides(const Shape& shape, std::span<const uint8_t> order) {
  Shape strides(shape.size());
  uint64_t stride = 1;
  for (size_t place = shape.size(); place--;) {
    size_t axis = order.empty() ? place : order[place];
    strides.at(axis) = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

Array Array::allocate(std::string dtype, Shape shape, std::span<const uint8_t> order) {
  Shape strides = dense_strides(shape, order);
  Array array{std::move(dtype), std::move(shape), std::move(strides)};
  array.data = operator new(array.nbytes());
  array.owner = {array.data, [](void* memory) { operator delete(memory); }};
  return array;
}

size_t Array::count() const {
  size_t count = 1;
  for (int64_t size : shape) count *= size;
  return count;
}

bool Array::is_dense(std::span<const uint8_t> order) const {
  int64_t stride = 1;
  for (size_t place = shape.size(); place--;) {
    size_t axis = order.empty() ? place : order[place];
    if (shape.at(axis) > 1 && strides[axis] != stride) return false;
    stride *= shape[axis];
  }
  return true;
}

void copy(const Array& from, const Array& to) {
  if (from.shape != to.shape) fail("A tensor has the shape ", written(from.shape), ", not ", written(to.shape), ".");
  if (!to.count()) return;
  if (from.dtype != to.dtype) return convert(from, to);
  if (from.data && from.is_dense() && to.is_dense()) return void(std::memcpy(to.data, from.data, to.nbytes()));
  // clang-format off
  switch (dtype_called(to.dtype).size) {
    case 1: return copy_as<uint8_t>(from, to);
    case 2: return copy_as<uint16_t>(from, to);
    case 4: return copy_as<uint32_t>(from, to);
    case 8: return copy_as<uint64_t>(from, to);
    default: return copy_as<std::array<uint64_t, 2>>(from, to);
  }
  // clang-format on
}

Array converted(const Array& array, std::string dtype, std::span<const uint8_t> order) {
  Array result = Array::allocate(std::move(dtype), array.shape, order);
  copy(array, result);
  return result;
}

Array array_of(const executorch::aten::Tensor& tensor) {
  auto dtype = std::ranges::find(kDtypes, tensor.scalar_type(), &Dtype::type);
  if (dtype == std::end(kDtypes)) {
    fail("A tensor of ", executorch::runtime::toString(tensor.scalar_type()), " cannot be passed on.");
  }
  return {dtype->name, Shape(tensor.sizes().begin(), tensor.sizes().end()),
          Shape(tensor.strides().begin(), tensor.strides().end()), tensor.mutable_data_ptr()};
}

Value value_of(const executorch::runtime::EValue& value) {
  if (value.isTensor()) return array_of(value.toTensor());
  if (value.isInt()) return value.toInt();
  if (value.isDouble()) return value.toDouble();
  if (value.isBool()) return value.toBool();
  if (value.isString()) return std::string(value.toString());
  if (!value.isNone()) fail("A list cannot be passed on.");
  return {};
}

std::string written(const Value& value) {
  if (auto* array = std::get_if<Array>(&value)) return array->dtype + written(array->shape);
  if (auto* flag = std::get_if<bool>(&value)) return *flag ? "True" : "False";
  if (auto* whole = std::get_if<int64_t>(&value)) return std::to_string(*whole);
  if (auto* number = std::get_if<double>(&value)) return written_number(*number);
  if (auto* text = std::get_if<std::string>(&value)) return written_text(*text);
  return "None";
}

std::string written(const Shape& shape) {
  return message("[", joined(shape, ", ", [](int64_t size) { return std::to_string(size); }), "]");
}

}  // namespace pomona
