// Where MLX works, and the one place where a call waits for it.
#pragma once

#include <mlx/array.h>
#include <mlx/config.h>
#include <mlx/stream.h>

#include <vector>

namespace pomona::mlx {

namespace mx = ::mlx::core;
using Arrays = std::vector<mx::array>;

// Any thread may use these streams, one at a time.
// The CPU, for what Metal lacks or the host has to read.
mx::Stream host_stream();
// The GPU. Where there is none it is the host's stream, or with POMONA_MLX_LIKE_METAL a second one on the CPU, which
// gets the calls that a GPU would.
mx::Stream device_stream();

// Whether steps on `stream` use MLX's own fused operations and its compiler, which are slow on a CPU.
inline bool works_like_metal(mx::Stream stream) { return stream != host_stream(); }

// While the result lives, this thread's float32 matmuls keep all their bits, unless MLX_ENABLE_TF32 says otherwise.
// MLX's own default is TF32, on the chips that have it.
mx::config::ScopedUpdate whole_float32();

void evaluate(Arrays arrays);
// Starts the work, and does not wait for it.
void submit(Arrays arrays);

}  // namespace pomona::mlx
