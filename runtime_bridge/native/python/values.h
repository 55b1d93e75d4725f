// Values between C++ and Python, where a tensor is torch's.
#pragma once

#include <nanobind/nanobind.h>

#include "core/envelope.h"
#include "core/values.h"

namespace pomona::python {

namespace nb = nanobind;

// Before any other function here is called.
void import_torch();

// Whether all are real tensors whose memory, on the CPU, holds their values as they are.
bool are_plain_tensors(nb::list values);

// Tensors, numbers, strings and None. A tensor is borrowed.
std::vector<Value> values_of(nb::list values);

// A tensor has to be dense in some order of its axes, and is copied.
nb::object to_python(const Value& value);

// A torch tensor over the same memory.
nb::object view_of(const Array& array);

// The memory of anything that has DLPack, on the CPU.
Array memory_of(nb::handle exporter);

inline Bytes bytes_of(const nb::bytes& data) { return {static_cast<const uint8_t*>(data.data()), data.size()}; }

// A damaged file can put any bytes into a message.
nb::object text_of(std::string_view text);

}  // namespace pomona::python
