// Work that takes the host less time to do than to hand to MLX's scheduler.
#pragma once

#include "mlx_backend/streams.h"

namespace pomona::mlx {

// Completes `x`, or the nodes just beneath it, where they need only arrays that are complete: any view, and arithmetic
// on a few integers that is meant for the host's stream. The checks of a call's positions then wait for no thread.
void complete_if_trivial(mx::array& x);

}  // namespace pomona::mlx
