// Single kernels for the CPU, where MLX takes up to twenty operations, works element by element, or has no BLAS.
#pragma once

#include <mlx/ops.h>

#include "mlx_backend/ops/fast.h"
#include "mlx_backend/ops/views.h"

namespace pomona::mlx::cpu {

#ifdef __APPLE__

// Apple builds leave this folder out: the work is on the GPU, and MLX has Accelerate for the rest.
inline mx::array matmul(mx::Stream stream, mx::array x, mx::array y) { return product(stream, x, y, std::nullopt); }
inline mx::array addmm(mx::Stream stream, mx::array bias, mx::array x, mx::array y) {
  return product(stream, x, y, bias);
}
inline mx::array convolution(mx::Stream stream, mx::array x, mx::array weight, std::vector<int> stride,
                             std::vector<int> low, std::vector<int> high, std::vector<int> dilation,
                             std::vector<int> spread, int groups) {
  return mx::conv_general(x, weight, stride, low, high, dilation, spread, groups, false, stream);
}

inline constexpr auto no_kernel = [](const auto&...) { return MaybeArray(); };
inline constexpr auto sigmoid = no_kernel, erf = no_kernel, softmax = no_kernel, rms_norm = no_kernel,
                      layer_norm = no_kernel, rope = no_kernel, attention = no_kernel, quantized_matmul = no_kernel;

#else

// All of them compute half precision in float32.
// These equal the MLX function of their name, and call that where they have no kernel.
mx::array matmul(mx::Stream stream, mx::array x, mx::array y);
mx::array addmm(mx::Stream stream, mx::array bias, mx::array x, mx::array y);
mx::array convolution(mx::Stream stream, mx::array x, mx::array weight, std::vector<int> stride, std::vector<int> low,
                      std::vector<int> high, std::vector<int> dilation, std::vector<int> spread, int groups);

// These equal the function of their name in ops/fast.h, and give nothing where they have no kernel.
MaybeArray sigmoid(mx::Stream stream, const mx::array& x);
MaybeArray erf(mx::Stream stream, const mx::array& x);
MaybeArray softmax(mx::Stream stream, const mx::array& x, int axis);
MaybeArray rms_norm(mx::Stream stream, mx::array x, MaybeArray weight, float eps);
MaybeArray layer_norm(mx::Stream stream, mx::array x, MaybeArray weight, MaybeArray bias, float eps);
MaybeArray rope(mx::Stream stream, mx::array x, int dims, mx::array offsets, mx::array periods);
MaybeArray attention(mx::Stream stream, mx::array q, mx::array k, mx::array v, float scale, bool causal,
                     MaybeArray mask);
// `general` is MLX's own matmul, unevaluated. That has checked the arguments, and gives the shape.
MaybeArray quantized_matmul(mx::Stream stream, mx::array x, mx::array packed, mx::array scales, mx::array biases,
                            int group, int bits, const mx::array& general);

#endif

}  // namespace pomona::mlx::cpu
