// The bindings of the cache, and of the checks that tools make of a file without loading it.
#pragma once

#include <nanobind/nanobind.h>

namespace pomona::python {

void bind_storage(nanobind::module_ module);

}  // namespace pomona::python
