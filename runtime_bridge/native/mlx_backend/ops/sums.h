// Sums that stay accurate however long they are. Each is MLX's own function until it is long.
#pragma once

#include "mlx_backend/streams.h"

namespace pomona::mlx {

// Whether MLX's kernel on `stream` would add so many terms in one run that the later ones lose their low bits.
bool is_long(mx::Stream stream, size_t terms);

mx::array sum(mx::Stream stream, mx::array x, std::vector<int> axes, bool keep);
mx::array mean(mx::Stream stream, mx::array x, std::vector<int> axes, bool keep);
mx::array logsumexp(mx::Stream stream, mx::array x, std::vector<int> axes, bool keep);
mx::array cumsum(mx::Stream stream, mx::array x, int axis);
mx::array logcumsumexp(mx::Stream stream, mx::array x, int axis);

}  // namespace pomona::mlx
