#include "mlx_backend/ops/fast.h"

#include <mlx/fast.h>
#include <mlx/ops.h>

#include <numbers>

#include "mlx_backend/cpu/kernels.h"
#include "mlx_backend/ops/attention.h"
#include "mlx_backend/ops/sums.h"
#include "mlx_backend/recording.h"

namespace pomona::mlx {
namespace {

using A = mx::array;
using S = mx::Stream;
using recording::as_one_kernel;

bool is_cpu(S s) { return s.device == mx::Device::cpu; }

A widened(const A& x, S s) { return mx::astype(x, mx::promote_types(x.dtype(), mx::float32), s); }

Arrays present(std::initializer_list<MaybeArray> arrays) {
  Arrays found;
  for (const auto& each : arrays) {
    if (each) found.push_back(*each);
  }
  return found;
}

// The norm of rows that are too long for MLX's own. `rows` is wide, and centered if it is to be.
A long_norm(S s, const A& rows, const MaybeArray& weight, const MaybeArray& bias, float eps, mx::Dtype dtype) {
  A result = mx::multiply(rows, mx::rsqrt(mx::add(mean(s, mx::square(rows, s), {-1}, true), A(eps), s), s), s);
  if (weight) result = mx::multiply(result, *weight, s);
  if (bias) result = mx::add(result, *bias, s);
  return mx::astype(result, dtype, s);
}

}  // namespace

A exp(S s, A x) {
  if (!is_cpu(s)) return mx::exp(x, s);
  // MLX's CPU kernel overflows from 88, and eager from 88.7.
  A root = mx::exp(mx::multiply(widened(x, s), A(0.5f), s), s);
  return as_one_kernel("Exp", mx::astype(mx::square(root, s), x.dtype(), s), {x});
}

A erf(S s, A x) {
  if (!is_cpu(s)) return mx::erf(x, s);
  if (MaybeArray result = cpu::erf(s, x)) return *result;
  // Near 0, the error of MLX's CPU kernel is as large as the result, so take the series there.
  A wide = widened(x, s), square = mx::square(wide, s), series(0.1f);
  for (float term : {-1 / 3.f, 1.f}) series = mx::add(mx::multiply(series, square, s), A(term), s);
  series = mx::multiply(series, mx::multiply(wide, A(2 * std::numbers::inv_sqrtpi_v<float>), s), s);
  A result = mx::where(mx::less(square, A(0.01f), s), series, mx::erf(wide, s), s);
  return as_one_kernel("Erf", mx::astype(result, x.dtype(), s), {x});
}

// Beside the 1, the error of MLX's CPU kernel near 0 is rounded away.
A one_plus_erf(S s, A x) {
  MaybeArray own = cpu::erf(s, x);
  return mx::add(own ? *own : mx::erf(x, s), A(1, x.dtype()), s);
}

A sigmoid(S s, A x) {
  MaybeArray result = cpu::sigmoid(s, x);
  return result ? *result : mx::sigmoid(x, s);
}

A softmax(S s, A x, int axis) {
  if (MaybeArray result = cpu::softmax(s, x, axis)) return *result;
  if (!is_long(s, x.shape(axis))) return mx::softmax(x, std::vector{axis}, true, s);
  A rough = mx::softmax(widened(x, s), std::vector{axis}, true, s);  // A whole row is off by one factor.
  return as_one_kernel("Softmax", mx::astype(mx::divide(rough, sum(s, rough, {axis}, true), s), x.dtype(), s), {x});
}

A rms_norm(S s, A x, MaybeArray weight, float eps) {
  if (MaybeArray result = cpu::rms_norm(s, x, weight, eps)) return *result;
  A result = is_long(s, x.shape(-1)) ? long_norm(s, widened(x, s), weight, {}, eps, x.dtype())
                                     : mx::fast::rms_norm(x, weight, eps, s);
  return as_one_kernel("RMSNorm", result, present({x, weight}));
}

A layer_norm(S s, A x, MaybeArray weight, MaybeArray bias, float eps) {
  if (MaybeArray result = cpu::layer_norm(s, x, weight, bias, eps)) return *result;
  auto centered = [&](const A& rows) { return mx::subtract(rows, mean(s, rows, {-1}, true), s); };
  A result = is_long(s, x.shape(-1)) ? long_norm(s, centered(widened(x, s)), weight, bias, eps, x.dtype())
                                     : mx::fast::layer_norm(x, weight, bias, eps, s);
  return as_one_kernel("LayerNorm", result, present({x, weight, bias}));
}

A rope(S s, A x, int dims, A offsets, A periods) {
  if (MaybeArray result = cpu::rope(s, x, dims, offsets, periods)) return *result;
  // Metal's kernel rotates in float32. MLX's steps for the CPU would round the sines first.
  A result = mx::fast::rope(is_cpu(s) ? widened(x, s) : x, dims, false, std::nullopt, 1, offsets, periods, s);
  return as_one_kernel("RoPE", mx::astype(result, x.dtype(), s), {x, offsets, periods});
}

A attention(S s, A q, A k, A v, float scale, bool causal, MaybeArray mask) {
  if (MaybeArray result = cpu::attention(s, q, k, v, scale, causal, mask)) return *result;
  return attention_with_sinks(s, q, k, v, scale, causal, mask, std::nullopt);
}

A attention_with_sinks(S s, A q, A k, A v, float scale, bool causal, MaybeArray mask, MaybeArray sinks) {
  const Attention whole{s, q, k, v, scale, causal && q.shape(2) > 1, mask, sinks};  // The last query sees all keys.
  if (MaybeArray result = whole.fused()) return *result;
  if (MaybeArray result = whole.fused_in_parts()) return *result;
  return whole.written_out();
}

A quantized_matmul(S s, A x, A packed, A scales, MaybeArray biases, int group, int bits) {
  auto product = [&](const A& rows) {
    return mx::quantized_matmul(rows, packed, scales, biases, true, group, bits, biases ? "affine" : "mxfp4", s);
  };
  A result = product(x);
  if (!is_cpu(s)) return result;
  MaybeArray own = biases ? cpu::quantized_matmul(s, x, packed, scales, *biases, group, bits, result) : std::nullopt;
  if (own) return *own;
  // Metal's kernel sums in float32, and MLX's CPU kernel in the dtype of the result.
  result = mx::astype(product(widened(x, s)), result.dtype(), s);
  return as_one_kernel("QuantizedMatmul", result, present({x, packed, scales, biases}));
}

}  // namespace pomona::mlx
