// Single kernels for the CPU, where MLX takes up to twenty operations, works element by element, or has no BLAS.
#pragma once

#include "mlx_backend/frame.h"

namespace pomona::mlx::cpu {

using MaybeArray = std::optional<mx::array>;

// Each equals the MLX function of its name, and calls that on Metal. In half precision they compute in float32.
mx::array sigmoid(mx::Stream stream, mx::array x);
mx::array erf(mx::Stream stream, mx::array x);
mx::array softmax(mx::Stream stream, mx::array x, int axis);
mx::array rms_norm(mx::Stream stream, mx::array x, MaybeArray weight, float eps);
mx::array layer_norm(mx::Stream stream, mx::array x, MaybeArray weight, MaybeArray bias, float eps);
// `x` is [tokens, heads, 1, width], with one offset for each token.
mx::array rope(mx::Stream stream, mx::array x, int dims, mx::array offsets, mx::array periods);
mx::array matmul(mx::Stream stream, mx::array x, mx::array y);
mx::array addmm(mx::Stream stream, mx::array bias, mx::array x, mx::array y);
mx::array quantized_matmul(mx::Stream stream, mx::array x, mx::array packed, mx::array scales, mx::array biases,
                           int group, int bits);
mx::array convolution(mx::Stream stream, mx::array x, mx::array weight, std::vector<int> stride, std::vector<int> low,
                      std::vector<int> high, std::vector<int> dilation, std::vector<int> spread, int groups);

// Nothing where there is no such kernel.
MaybeArray attention(mx::Stream stream, mx::array q, mx::array k, mx::array v, float scale, bool causal,
                     MaybeArray mask);

}  // namespace pomona::mlx::cpu
