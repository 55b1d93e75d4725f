// Matmuls in which each matrix of a batch picks its own weight, and no other weight is read.
#pragma once

#include "mlx_backend/streams.h"

namespace pomona::mlx {

// x[i] @ weights[chosen[i]]. Both have rank 3, and the indices are in range.
mx::array gather_mm(mx::Stream stream, mx::array x, mx::array weights, mx::array chosen);
// The same with packed weights, each of which is transposed.
mx::array gather_qmm(mx::Stream stream, mx::array x, mx::array packed, mx::array scales,
                     std::optional<mx::array> biases, int group, int bits, mx::array chosen);

}  // namespace pomona::mlx
