// Tensors between ExecuTorch and Python, through DLPack.
#pragma once

#include <executorch/extension/tensor/tensor_ptr.h>
#include <executorch/runtime/core/evalue.h>
#include <nanobind/ndarray.h>

namespace pomona::python {

namespace nb = nanobind;
using Array = nb::ndarray<nb::ro, nb::device::cpu>;

// A torch tensor, number, string or None. A tensor is a copy if `copy`, and otherwise a view.
nb::object to_python(const executorch::runtime::EValue& value, bool copy);

// The memory of a torch tensor on the CPU.
Array array_of(nb::handle tensor);

// A view of `array`, whose memory has its axes in `order`.
executorch::extension::TensorPtr view_of(const Array& array, std::vector<uint8_t> order);

executorch::aten::ScalarType scalar_type_of(const Array& array);

}  // namespace pomona::python
