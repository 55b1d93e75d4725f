// The submodule `recording`, which reads what the MLX backend asks of its device.
#pragma once

#include <nanobind/nanobind.h>

namespace pomona::python {

void bind_recording(nanobind::module_ module);
void bind_timeline(nanobind::module_ module);

}  // namespace pomona::python
