// The array operations that a payload may use. Each is one line: its name, its parameters, and the call to MLX.

#include <mlx/fft.h>
#include <mlx/ops.h>

#include "mlx_backend/cpu/kernels.h"
#include "mlx_backend/decoder.h"
#include "mlx_backend/ops/experts.h"
#include "mlx_backend/ops/fast.h"
#include "mlx_backend/ops/immediate.h"
#include "mlx_backend/ops/sums.h"
#include "mlx_backend/ops/views.h"
#include "mlx_backend/weights.h"

namespace pomona::mlx {
namespace {

using S = mx::Stream;
using A = mx::array;
using Ints = std::vector<int>;
using mx::Dtype;
using mx::Shape;

// An empty array needs no kernel, and not all of Metal's expect one.
A unless_empty(A x) { return x.size() ? x : A(std::initializer_list<bool>(), x.shape(), x.dtype()); }

template <typename... Parameters, size_t... I>
Builder builder(A (*call)(S, Parameters...), std::index_sequence<I...>) {
  return [call](Decoder& decoder, const Instruction& step) -> Step {
    if (step.arguments.size() != sizeof...(I) || step.results.size() != 1) fail("a primitive has the wrong arity");
    std::tuple operands{decoder.operand<Parameters>(step.arguments[I])...};
    return [call, operands = std::move(operands), stream = step.stream, result = step.results[0]](Frame& frame) {
      A made = unless_empty(call(stream, std::get<I>(operands)(frame)...));
      if (!frame.is_traced) complete_if_trivial(made);
      frame.arrays[result] = std::move(made);
    };
  };
}

template <typename... Parameters>
Builder builder(A (*call)(S, Parameters...)) {
  return builder(call, std::index_sequence_for<Parameters...>{});
}

A scalar(S, Number value, Dtype dtype) {
  if (dtype == mx::bool_) return A(real(value) != 0);
  return mx::issubdtype(dtype, mx::integer) ? A(integer(value), dtype) : A(real(value), dtype);
}

// MLX would broadcast the indices on the calling thread's default stream.
Arrays together(const Arrays& indices, S s) { return mx::broadcast_arrays(indices, s); }

}  // namespace

#define PRIMITIVE(name, call, ...) {#name, builder(+[](S s, __VA_ARGS__) -> A { return call; })}
#define OWN(name) {#name, builder(mlx::name)}
#define UNARY(name) PRIMITIVE(name, mx::name(x, s), A x)
#define BINARY(name) PRIMITIVE(name, mx::name(x, y, s), A x, A y)
#define REDUCTION(name) PRIMITIVE(name, mx::name(x, axes, keep, s), A x, Ints axes, bool keep)
#define SCAN(name) PRIMITIVE(name, mx::name(x, axis, false, true, s), A x, int axis)
#define SCATTER(name) PRIMITIVE(name, mx::name(x, together(at, s), new_, axes, s), A x, Arrays at, A new_, Ints axes)

Builders primitives() {
  // clang-format off
  return {
      UNARY(abs), UNARY(negative), UNARY(sign), UNARY(square), UNARY(sqrt), UNARY(rsqrt), UNARY(reciprocal),
      UNARY(floor), UNARY(ceil), UNARY(round), UNARY(expm1), UNARY(log), UNARY(log2), UNARY(log10),
      UNARY(log1p), UNARY(erfinv), UNARY(sin), UNARY(cos), UNARY(tan), UNARY(sinh),
      UNARY(cosh), UNARY(tanh), UNARY(arcsin), UNARY(arccos), UNARY(arctan), UNARY(arcsinh), UNARY(arccosh),
      UNARY(arctanh), UNARY(isnan), UNARY(isinf), UNARY(logical_not), UNARY(bitwise_invert),
      BINARY(add), BINARY(subtract), BINARY(multiply), BINARY(divide), BINARY(floor_divide), BINARY(remainder),
      BINARY(power), BINARY(maximum), BINARY(minimum), BINARY(arctan2), BINARY(equal), BINARY(not_equal),
      BINARY(less), BINARY(less_equal), BINARY(greater), BINARY(greater_equal), BINARY(logical_and),
      BINARY(logical_or), BINARY(bitwise_and), BINARY(bitwise_or), BINARY(bitwise_xor), BINARY(left_shift),
      BINARY(right_shift),
      REDUCTION(prod), REDUCTION(max), REDUCTION(min), REDUCTION(any), REDUCTION(all),
      SCAN(cummax), SCAN(cummin),
      SCATTER(scatter), SCATTER(scatter_add), SCATTER(scatter_prod), SCATTER(scatter_max), SCATTER(scatter_min),
      {"scalar", builder(scalar)},
      {"matmul", builder(cpu::matmul)},
      {"addmm", builder(cpu::addmm)},
      {"convolution", builder(cpu::convolution)},
      OWN(grow),
      OWN(reshape), OWN(transpose), OWN(sum), OWN(mean), OWN(logsumexp), OWN(cumsum), OWN(logcumsumexp),
      OWN(exp), OWN(erf), OWN(sigmoid), OWN(softmax), OWN(rms_norm), OWN(layer_norm), OWN(rope), OWN(attention),
      OWN(attention_with_sinks), OWN(one_plus_erf),
      OWN(quantized_matmul),
      PRIMITIVE(cumprod, mx::cumprod(x, axis, false, true, x.dtype(), s), A x, int axis),
      PRIMITIVE(where, mx::where(test, x, y, s), A test, A x, A y),
      PRIMITIVE(astype, mx::astype(x, dtype, s), A x, Dtype dtype),
      PRIMITIVE(view, mx::view(x, dtype, s), A x, Dtype dtype),
      PRIMITIVE(arange, mx::arange(0, count, 1, dtype, s), int count, Dtype dtype),
      PRIMITIVE(broadcast_to, mx::broadcast_to(x, shape, s), A x, Shape shape),
      PRIMITIVE(contiguous, mx::contiguous(x, false, s), A x),
      PRIMITIVE(concatenate, mx::concatenate(parts, axis, s), Arrays parts, int axis),
      PRIMITIVE(slice, mx::slice(x, start, stop, step, s), A x, Shape start, Shape stop, Shape step),
      PRIMITIVE(slice_update, mx::slice_update(x, new_, start, stop, step, s),
                A x, A new_, Shape start, Shape stop, Shape step),
      PRIMITIVE(pad, mx::pad(x, axes, low, high, fill, "constant", s), A x, Ints axes, Shape low, Shape high, A fill),
      PRIMITIVE(take, mx::take(x, at, axis, s), A x, A at, int axis),
      PRIMITIVE(take_along_axis, mx::take_along_axis(x, at, axis, s), A x, A at, int axis),
      PRIMITIVE(gather, mx::gather(x, together(at, s), axes, sizes, s), A x, Arrays at, Ints axes, Shape sizes),
      OWN(gather_mm), OWN(gather_qmm),
      PRIMITIVE(fft, mx::fft::fftn(x, std::vector{axis}, mx::fft::FFTNorm::Backward, s), A x, int axis),
      PRIMITIVE(argmax, mx::argmax(x, axis, true, s), A x, int axis),
      PRIMITIVE(argmin, mx::argmin(x, axis, true, s), A x, int axis),
      PRIMITIVE(argsort, mx::argsort(x, axis, s), A x, int axis),
      PRIMITIVE(dequantize, mx::dequantize(packed, scales, biases, group, bits, biases ? "affine" : "mxfp4", {}, {}, s),
                A packed, A scales, MaybeArray biases, int group, int bits),
  };
  // clang-format on
}

}  // namespace pomona::mlx
