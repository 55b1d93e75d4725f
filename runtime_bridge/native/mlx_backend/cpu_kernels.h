// Single float32 kernels for the CPU, where MLX takes up to twenty operations, or copies element by element.
#pragma once

#include "mlx_backend/frame.h"

namespace pomona::mlx {

// Each equals the MLX function of its name, and calls that on Metal and for other dtypes.
mx::array sigmoid(mx::Stream stream, mx::array x);
mx::array rms_norm(mx::Stream stream, mx::array x, std::optional<mx::array> weight, float eps);
// `x` is [tokens, heads, 1, width], with one offset for each token.
mx::array rope(mx::Stream stream, mx::array x, int dims, mx::array offsets, mx::array periods);
mx::array convolution(mx::Stream stream, mx::array x, mx::array weight, std::vector<int> stride, std::vector<int> low,
                      std::vector<int> high, std::vector<int> dilation, std::vector<int> spread, int groups);

}  // namespace pomona::mlx
