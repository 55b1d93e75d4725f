// The ExecuTorch backend PomonaMLX. It has no Python in it, so an app can link it.
#pragma once

#include <executorch/runtime/core/error.h>

namespace pomona::mlx {

inline constexpr const char* kBackendName = "PomonaMLX";

// Registers the backend with ExecuTorch. Later calls do nothing.
executorch::runtime::Error register_backend();

// Lets the host end a long call, and other threads use MLX. For a loop to call when nothing is being evaluated.
void allow_interruption();

}  // namespace pomona::mlx
