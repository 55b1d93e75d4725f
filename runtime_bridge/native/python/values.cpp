#include "python/values.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "core/error.h"

namespace pomona::python {
namespace {

using Code = nb::dlpack::dtype_code;

constexpr nb::dlpack::dtype dtype(Code code, uint8_t bits) { return {uint8_t(code), bits, 1}; }

constexpr std::pair<std::string_view, nb::dlpack::dtype> kTypes[] = {
    {"float32", dtype(Code::Float, 32)},
    {"int64", dtype(Code::Int, 64)},
    {"float16", dtype(Code::Float, 16)},
    {"bfloat16", dtype(Code::Bfloat, 16)},
    {"float64", dtype(Code::Float, 64)},
    {"int32", dtype(Code::Int, 32)},
    {"int16", dtype(Code::Int, 16)},
    {"int8", dtype(Code::Int, 8)},
    {"bool", dtype(Code::Bool, 8)},
    {"uint8", dtype(Code::UInt, 8)},
    {"uint16", dtype(Code::UInt, 16)},
    {"uint32", dtype(Code::UInt, 32)},
    {"uint64", dtype(Code::UInt, 64)},
    {"complex64", dtype(Code::Complex, 64)},
    {"complex128", dtype(Code::Complex, 128)},
};

nb::dlpack::dtype dtype_of(const Array& array) {
  for (auto [name, dtype] : kTypes) {
    if (name == array.dtype) return dtype;
  }
  fail("A tensor of ", array.dtype, " cannot be passed to Python.");
}

nb::object tensor_over(const Array& array, void* data, nb::handle owner) {
  // torch's public DLPack functions spend longer on choosing a protocol than a small model takes to run.
  static const nb::handle from_capsule = nb::object(nb::module_::import_("torch._C").attr("_from_dlpack")).release();
  std::vector<size_t> shape(array.shape.begin(), array.shape.end());
  nb::ndarray<> exported(data, shape.size(), shape.data(), owner, array.strides.data(), dtype_of(array));
  return from_capsule(exported.cast(nb::rv_policy::reference));
}

// By its attributes, since DLPack refuses some of the tensors that a message has to name.
Array array_of(nb::handle tensor) {
  constexpr std::string_view kPrefix = "torch.";
  return {nb::str(nb::object(tensor.attr("dtype"))).c_str() + kPrefix.size(), nb::cast<Shape>(tensor.attr("shape")),
          nb::cast<Shape>(tensor.attr("stride")()),
          reinterpret_cast<void*>(nb::cast<uintptr_t>(tensor.attr("data_ptr")()))};
}

Value value_of(nb::handle value) {
  if (value.is_none()) return {};
  if (nb::isinstance<nb::bool_>(value)) return nb::cast<bool>(value);
  if (nb::isinstance<nb::int_>(value)) return nb::cast<int64_t>(value);
  if (nb::isinstance<nb::float_>(value)) return nb::cast<double>(value);
  if (nb::isinstance<nb::str>(value)) return nb::cast<std::string>(value);
  return array_of(value);
}

}  // namespace

std::vector<Value> values_of(nb::list values) {
  std::vector<Value> all;
  all.reserve(values.size());
  for (nb::handle each : values) all.push_back(value_of(each));
  return all;
}

nb::object to_python(const Value& value) {
  if (auto* flag = std::get_if<bool>(&value)) return nb::bool_(*flag);
  if (auto* whole = std::get_if<int64_t>(&value)) return nb::int_(*whole);
  if (auto* number = std::get_if<double>(&value)) return nb::float_(*number);
  if (auto* text = std::get_if<std::string>(&value)) return text_of(*text);
  auto* array = std::get_if<Array>(&value);
  if (!array) return nb::none();
  const size_t nbytes = array->nbytes();
  void* own = operator new(nbytes);
  nb::capsule owner(own, [](void* memory) noexcept { operator delete(memory); });
  if (nbytes) std::memcpy(own, array->data, nbytes);
  return tensor_over(*array, own, owner);
}

nb::object view_of(const Array& array) { return array.count() ? tensor_over(array, array.data, {}) : to_python(array); }

Array memory_of(nb::handle exporter) {
  using Imported = nb::ndarray<nb::ro, nb::device::cpu>;
  auto found = std::make_shared<Imported>(nb::cast<Imported>(exporter, false));
  for (auto [name, dtype] : kTypes) {
    if (dtype != found->dtype()) continue;
    return {std::string(name), Shape(found->shape_ptr(), found->shape_ptr() + found->ndim()),
            Shape(found->stride_ptr(), found->stride_ptr() + found->ndim()), const_cast<void*>(found->data()), found};
  }
  fail("A tensor has a dtype that ExecuTorch lacks.");
}

nb::object text_of(std::string_view text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"));
}

}  // namespace pomona::python
