#include "python/values.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <optional>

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

// DLManagedTensorVersioned and DLPackExchangeAPI of DLPack 1.3, which nanobind does not declare. With them a tensor
// crosses to or from torch in one C call, where attributes and capsules take as long as a small model runs.
struct ManagedTensor {
  uint32_t version[2] = {1, 3};
  void* context = nullptr;
  void (*deleter)(ManagedTensor*) = nullptr;
  uint64_t flags = 0;
  nb::dlpack::dltensor tensor = {};
};

struct ExchangeApi {
  uint32_t version[2];
  void *previous, *allocate, *export_managed;
  int (*import_managed)(ManagedTensor*, PyObject**);
  int (*view)(PyObject*, nb::dlpack::dltensor*);
};

// Both are set once, while the module is imported.
nb::handle tensor_type;
const ExchangeApi* exchange = nullptr;

// The tensor keeps `array`, and with it any memory that it owns.
nb::object tensor_over(Array array) {
  struct Held : ManagedTensor {
    Array array;
  };
  const nb::dlpack::dtype dtype = dtype_of(array);
  auto* held = new Held{{}, std::move(array)};
  Array& kept = held->array;
  held->deleter = [](ManagedTensor* self) { delete static_cast<Held*>(self); };
  held->tensor = {kept.data, {nb::device::cpu::value, 0}, int32_t(kept.shape.size()),
                  dtype,     kept.shape.data(),           kept.strides.data(),
                  0};
  PyObject* tensor = nullptr;
  if (exchange->import_managed(held, &tensor)) throw nb::python_error();
  return nb::steal(tensor);
}

// Nothing for a subclass, and for a tensor that is not strided memory on the CPU.
std::optional<nb::dlpack::dltensor> strided_view(nb::handle value) {
  if (!value.type().is(tensor_type)) return std::nullopt;
  nb::dlpack::dltensor view;
  if (exchange->view(value.ptr(), &view)) return PyErr_Clear(), std::nullopt;
  return view.device.device_type == nb::device::cpu::value ? std::optional(view) : std::nullopt;
}

std::optional<Array> array_over(const nb::dlpack::dltensor& view) {
  for (auto [name, dtype] : kTypes) {
    if (dtype != view.dtype) continue;
    return Array{std::string(name), Shape(view.shape, view.shape + view.ndim),
                 Shape(view.strides, view.strides + view.ndim), static_cast<char*>(view.data) + view.byte_offset};
  }
  return std::nullopt;
}

// By its attributes, since DLPack refuses some of the tensors that a message has to name.
Array array_of(nb::handle tensor) {
  constexpr std::string_view kPrefix = "torch.";
  return {nb::str(nb::object(tensor.attr("dtype"))).c_str() + kPrefix.size(), nb::cast<Shape>(tensor.attr("shape")),
          nb::cast<Shape>(tensor.attr("stride")()),
          reinterpret_cast<void*>(nb::cast<uintptr_t>(tensor.attr("data_ptr")()))};
}

Value value_of(nb::handle value) {
  if (auto view = strided_view(value)) {
    if (auto array = array_over(*view)) return std::move(*array);
  }
  if (value.is_none()) return {};
  if (nb::isinstance<nb::bool_>(value)) return nb::cast<bool>(value);
  if (nb::isinstance<nb::int_>(value)) return nb::cast<int64_t>(value);
  if (nb::isinstance<nb::float_>(value)) return nb::cast<double>(value);
  if (nb::isinstance<nb::str>(value)) return nb::cast<std::string>(value);
  return array_of(value);
}

}  // namespace

void import_torch() {
  tensor_type = nb::object(nb::module_::import_("torch").attr("Tensor")).release();
  exchange = static_cast<ExchangeApi*>(nb::cast<nb::capsule>(tensor_type.attr("__dlpack_c_exchange_api__")).data());
  if (exchange->version[0] != 1 || !exchange->view) fail("torch has a version of DLPack that pomona does not know.");
}

bool are_plain_tensors(nb::list values) {
  static const nb::handle is_neg = nb::object(tensor_type.attr("is_neg")).release();
  for (nb::handle each : values) {
    auto view = strided_view(each);
    if (!view || view->dtype.code == uint8_t(Code::Complex) || is_neg(each).is(Py_True)) return false;
  }
  return true;
}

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
  Array own = Array::allocate(array->dtype, array->shape);
  own.strides = array->strides;
  if (own.count()) std::memcpy(own.data, array->data, own.nbytes());
  return tensor_over(std::move(own));
}

nb::object view_of(const Array& array) { return array.count() ? tensor_over(array) : to_python(array); }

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
