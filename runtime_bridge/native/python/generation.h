// The generation engine for Python. tasks/ is the public face of it.
#pragma once

#include <nanobind/nanobind.h>

namespace pomona::python {

void bind_generation(nanobind::module_ module);

}  // namespace pomona::python
