// The binding of passes that are queued on MLX's device.
#pragma once

#include <nanobind/nanobind.h>

namespace pomona::python {

void bind_passes(nanobind::module_ module);

}  // namespace pomona::python
