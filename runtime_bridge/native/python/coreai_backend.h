// The ExecuTorch backend PomonaCoreAI: a thin shell around the engine in pomona.runtime_bridge.coreai.
#pragma once

#include <executorch/runtime/core/error.h>

namespace pomona::python {

// The entry of Session::shared that holds the engines' LoadContext, as a nanobind handle.
inline constexpr char kLoadContext[] = "coreai";

// Registers the backend with ExecuTorch. Later calls do nothing.
executorch::runtime::Error register_coreai_backend();

}  // namespace pomona::python
