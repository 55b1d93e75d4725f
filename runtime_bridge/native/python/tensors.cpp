#include "python/tensors.h"

#include <cstdlib>
#include <cstring>

#include "core/error.h"

namespace pomona::python {
namespace {

using executorch::aten::ScalarType;
using Code = nb::dlpack::dtype_code;

constexpr nb::dlpack::dtype dtype(Code code, uint8_t bits) { return {uint8_t(code), bits, 1}; }

constexpr std::pair<ScalarType, nb::dlpack::dtype> kTypes[] = {
    {ScalarType::Float, dtype(Code::Float, 32)},
    {ScalarType::Long, dtype(Code::Int, 64)},
    {ScalarType::Half, dtype(Code::Float, 16)},
    {ScalarType::BFloat16, dtype(Code::Bfloat, 16)},
    {ScalarType::Double, dtype(Code::Float, 64)},
    {ScalarType::Int, dtype(Code::Int, 32)},
    {ScalarType::Short, dtype(Code::Int, 16)},
    {ScalarType::Char, dtype(Code::Int, 8)},
    {ScalarType::Bool, dtype(Code::Bool, 8)},
    {ScalarType::Byte, dtype(Code::UInt, 8)},
    {ScalarType::UInt16, dtype(Code::UInt, 16)},
    {ScalarType::UInt32, dtype(Code::UInt, 32)},
    {ScalarType::UInt64, dtype(Code::UInt, 64)},
    {ScalarType::ComplexFloat, dtype(Code::Complex, 64)},
    {ScalarType::ComplexDouble, dtype(Code::Complex, 128)},
};

nb::dlpack::dtype dtype_of(ScalarType wanted) {
  for (auto [type, dtype] : kTypes) {
    if (type == wanted) return dtype;
  }
  fail("A tensor of ", executorch::runtime::toString(wanted), " cannot be passed to Python.");
}

// torch's public DLPack functions spend longer on choosing a protocol than a small model takes to run.
nb::handle torch_function(const char* name) {
  return nb::object(nb::module_::import_("torch._C").attr(name)).release();
}

nb::object tensor_to_python(const executorch::aten::Tensor& tensor, bool copy) {
  std::vector<size_t> shape(tensor.sizes().begin(), tensor.sizes().end());
  std::vector<int64_t> strides(tensor.strides().begin(), tensor.strides().end());
  void* data = tensor.mutable_data_ptr();
  nb::object owner;
  if (copy || !data) {
    void* own = operator new(tensor.nbytes());
    owner = nb::capsule(own, [](void* memory) noexcept { operator delete(memory); });
    if (tensor.nbytes()) std::memcpy(own, data, tensor.nbytes());
    data = own;
  }
  nb::ndarray<> array(data, shape.size(), shape.data(), owner, strides.data(), dtype_of(tensor.scalar_type()));
  static const nb::handle from_capsule = torch_function("_from_dlpack");
  return from_capsule(array.cast(nb::rv_policy::reference));
}

}  // namespace

Array array_of(nb::handle tensor) {
  static const nb::handle to_capsule = torch_function("_to_dlpack");
  return nb::cast<Array>(to_capsule(tensor), false);
}

ScalarType scalar_type_of(const Array& array) {
  for (auto [type, dtype] : kTypes) {
    if (dtype == array.dtype()) return type;
  }
  fail("A tensor has a dtype that ExecuTorch lacks.");
}

nb::object to_python(const executorch::runtime::EValue& value, bool copy) {
  if (value.isTensor()) return tensor_to_python(value.toTensor(), copy);
  if (value.isInt()) return nb::int_(value.toInt());
  if (value.isDouble()) return nb::float_(value.toDouble());
  if (value.isBool()) return nb::bool_(value.toBool());
  if (value.isString()) return nb::str(value.toString().data(), value.toString().size());
  if (!value.isNone()) fail("A list cannot be passed to Python.");
  return nb::none();
}

executorch::extension::TensorPtr view_of(const Array& array, std::vector<uint8_t> order) {
  std::vector<executorch::aten::SizesType> shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  return executorch::extension::make_tensor_ptr(std::move(shape), const_cast<void*>(array.data()), std::move(order), {},
                                                scalar_type_of(array));
}

}  // namespace pomona::python
