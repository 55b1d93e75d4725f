#include "mlx_backend/tokens/sampling.h"

#include <mlx/ops.h>

#include "mlx_backend/ops/sums.h"

namespace pomona::mlx {
namespace {

using A = mx::array;
using S = mx::Stream;

A penalized(S s, const A& logits, const A& seen, float penalty) {
  A old = mx::take(logits, seen, s), factor(penalty);
  A lowered = mx::where(mx::greater(old, A(0.f), s), mx::divide(old, factor, s), mx::multiply(old, factor, s), s);
  return mx::put_along_axis(logits, seen, lowered, 0, s);
}

// The smallest weight among the largest ones that make up `share` of the total.
A least_of_share(S s, const A& weights, float share) {
  A rising = mx::sort(weights, s), totals = cumsum(s, rising, 0);
  A is_kept = mx::greater(totals, mx::multiply(mx::max(totals, s), A(1 - share), s), s);
  return mx::min(mx::where(is_kept, rising, A(1.f), s), s);
}

A exponential_draws(S s, Noise noise, int count) {
  std::vector<float> negated(count);
  for (int token = 0; token < count; ++token) negated[token] = -noise.uniform(token);
  return mx::negative(mx::log1p(A(negated.begin(), {count}, mx::float32), s), s);
}

}  // namespace

A sample(S s, A logits, const A& seen, const Sampling& how, Noise noise) {
  if (how.repetition_penalty != 1) {
    logits = penalized(s, mx::astype(logits, mx::float32, s), seen, how.repetition_penalty);
  }
  if (how.is_greedy()) return mx::argmax(logits, s);
  logits = mx::astype(logits, mx::float32, s);
  A scores = mx::divide(mx::subtract(logits, mx::max(logits, s), s), A(how.temperature), s),
    least(Sampling::kLeastScore), zero(0.f);
  if (0 < how.top_k && how.top_k < scores.shape(0)) {
    least = mx::maximum(least, mx::min(mx::topk(scores, how.top_k, s), s), s);
  }
  A weights = mx::where(mx::greater_equal(scores, least, s), mx::exp(scores, s), zero, s);
  if (how.top_p < 1) weights = mx::where(mx::less(weights, least_of_share(s, weights, how.top_p), s), zero, weights, s);
  if (how.min_p > 0) weights = mx::where(mx::less(weights, A(how.min_p), s), zero, weights, s);
  return mx::argmax(mx::divide(weights, exponential_draws(s, noise, weights.shape(0)), s), s);
}

}  // namespace pomona::mlx
