// The ExecuTorch backend PomonaCoreAI: a thin shell around the engine in pomona.runtime_bridge.coreai.
#pragma once

#include <executorch/runtime/core/error.h>
#include <nanobind/nanobind.h>

namespace pomona::python {

// Adds Session, as far as an engine uses it, to the Python module.
void bind_session(nanobind::module_& module);

// Registers the backend with ExecuTorch. Later calls do nothing.
executorch::runtime::Error register_coreai_backend();

}  // namespace pomona::python
