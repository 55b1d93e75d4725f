#include "mlx_backend/ops/experts.h"

#include <mlx/ops.h>

#include "mlx_backend/ops/immediate.h"
#include "mlx_backend/recording.h"

namespace pomona::mlx {
namespace {

using A = mx::array;
using S = mx::Stream;

// From this many rows on, it pays to sort them: Metal then reads a weight once for all of its rows. mlx-lm does so too.
constexpr int kRowsWorthSorting = 64;

// The places of the rows, for which MLX would launch a kernel.
std::optional<A> counted(int rows) {
  A places = mx::arange(rows, mx::uint32, host_stream());
  complete_if_trivial(places);
  return places.is_available() ? std::optional(places) : std::nullopt;
}

// `matmul` takes the rows, their places, their weights' places, and whether those are sorted.
A in_best_order(S s, const A& x, const A& chosen, auto matmul) {
  if (x.shape(1) != 1 || x.shape(0) < kRowsWorthSorting) return matmul(x, counted(x.shape(0)), chosen, false);
  A order = mx::argsort(chosen, 0, s);
  A sorted = matmul(mx::take(x, order, 0, s), std::nullopt, mx::take(chosen, order, 0, s), true);
  return mx::take(sorted, mx::argsort(order, 0, s), 0, s);
}

A wide(const A& x, S s) { return mx::astype(x, mx::float32, s); }

}  // namespace

A gather_mm(S s, A x, A weights, A chosen) {
  return in_best_order(s, x, chosen, [&](const A& rows, const std::optional<A>& own, const A& at, bool is_sorted) {
    if (s.device != mx::Device::cpu || x.dtype() == mx::float32)
      return mx::gather_mm(rows, weights, own, at, is_sorted, s);
    // The CPU's kernel takes only float32. Widen the chosen weights or all of them, whichever are fewer.
    A result = at.shape(0) < weights.shape(0) ? mx::matmul(wide(rows, s), wide(mx::take(weights, at, 0, s), s), s)
                                              : mx::gather_mm(wide(rows, s), wide(weights, s), own, at, is_sorted, s);
    return recording::as_one_kernel("GatherMM", mx::astype(result, x.dtype(), s), {rows, weights, at});
  });
}

A gather_qmm(S s, A x, A packed, A scales, std::optional<A> biases, int group, int bits, A chosen) {
  return in_best_order(s, x, chosen, [&](const A& rows, const std::optional<A>& own, const A& at, bool is_sorted) {
    auto matmul = [&](const A& left) {
      return mx::gather_qmm(left, packed, scales, biases, own, at, true, group, bits, biases ? "affine" : "mxfp4", {},
                            is_sorted, s);
    };
    if (s.device != mx::Device::cpu) return matmul(rows);
    // Metal's kernel sums in float32, and the CPU's in the dtype of the result.
    A result = mx::astype(matmul(wide(rows, s)), x.dtype(), s);
    std::vector<A> inputs{rows, packed, scales, at};
    if (biases) inputs.insert(inputs.end() - 1, *biases);
    return recording::as_one_kernel("GatherQMM", result, inputs);
  });
}

}  // namespace pomona::mlx
