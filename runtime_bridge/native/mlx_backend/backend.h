// The ExecuTorch backend PomonaMLX. It has no Python in it, so an app can link it.
#pragma once

#include <executorch/runtime/core/error.h>

#include <cstdint>
#include <vector>

namespace pomona::mlx {

inline constexpr const char* kBackendName = "PomonaMLX";

// Registers the backend with ExecuTorch. Later calls do nothing.
executorch::runtime::Error register_backend();

// Joins the group that MLX's environment describes, which must have `size` ranks, and returns this process's rank.
// Loading a file with collectives joins too.
int join_group(int size);

// Every rank's `values`, one after another. All ranks call it, each with as many.
std::vector<int64_t> gather_from_ranks(const std::vector<int64_t>& values);

// Lets the host end a long call, and other threads use MLX. For a loop to call when nothing is being evaluated.
void allow_interruption();

}  // namespace pomona::mlx
