#include "mlx_backend/ops/attention.h"

#include <mlx/fast.h>
#include <mlx/ops.h>
#include <mlx/primitives.h>

#include <limits>
#include <string_view>

#include "mlx_backend/ops/fast.h"
#include "mlx_backend/recording.h"

namespace pomona::mlx {
namespace {

constexpr const char* kKernel = "ScaledDotProductAttention";
// Metal's kernel for decoding takes so many queries, and so many for one head of keys.
constexpr int kFewQueries = 8, kQueriesOfAHead = 32;
constexpr int kLongestDraft = 16;

mx::array cut(const mx::array& x, int axis, int first, int end, mx::Stream s) {
  mx::Shape start(x.ndim(), 0), stop = x.shape();
  start[axis] = first, stop[axis] = end;
  return mx::slice(x, start, stop, s);
}

// What the Metal code path assumes on a CPU. A GPU is asked, since its rule changes with the chip and the release.
bool metal_has_kernel(const mx::array& q, const mx::array& k) {
  const int queries = q.shape(2);
  return queries > kFewQueries || (queries * (q.shape(1) / k.shape(1)) <= kQueriesOfAHead && q.shape(3) != 80);
}

}  // namespace

std::optional<mx::array> Attention::fused() const {
  static const std::string kCausal = "causal", kNone;
  auto attend = [&](const mx::array& queries) {
    return mx::fast::scaled_dot_product_attention(queries, k, v, scale, -1, is_causal ? kCausal : kNone, mask, sinks,
                                                  false, stream);
  };
  if (stream.device != mx::Device::cpu) {
    mx::array result = attend(q);
    return result.primitive().name() == std::string_view(kKernel) ? std::optional(result) : std::nullopt;
  }
  if (works_like_metal(stream) && !metal_has_kernel(q, k)) return std::nullopt;
  Arrays inputs = {q, k, v};
  for (const auto& each : {mask, sinks}) {
    if (each) inputs.push_back(*each);
  }
  mx::array result = mx::astype(attend(mx::astype(q, mx::float32, stream)), q.dtype(), stream);
  return recording::as_one_kernel(kKernel, result, inputs);
}

Attention Attention::part(int first, int end) const {
  Attention part = *this;
  part.q = cut(q, 2, first, end, stream);
  if (mask && mask->shape(-2) > 1) part.mask = cut(*mask, mask->ndim() - 2, first, end, stream);
  if (is_causal) {
    const int seen = k.shape(2) - (q.shape(2) - end);
    part.k = cut(k, 2, 0, seen, stream);
    part.v = cut(v, 2, 0, seen, stream);
  }
  return part;
}

std::optional<mx::array> Attention::fused_in_parts() const {
  const int queries = q.shape(2), step = std::min(kFewQueries, kQueriesOfAHead / (q.shape(1) / k.shape(1)));
  if (!step || queries <= step || queries > kLongestDraft || (is_causal && queries > k.shape(2))) return std::nullopt;
  Arrays parts;
  for (int first = 0; first < queries; first += step) {
    auto result = part(first, std::min(first + step, queries)).fused();
    if (!result) return std::nullopt;
    parts.push_back(*result);
  }
  return mx::concatenate(std::move(parts), 2, stream);
}

// The heads that share keys are stacked, so that those are not repeated.
mx::array Attention::written_out() const {
  const mx::Stream s = stream;
  const int queries = q.shape(2), keys = k.shape(2);
  auto stacked = [&](const mx::array& x) { return mx::reshape(x, {k.shape(0), k.shape(1), -1, x.shape(3)}, s); };
  auto by_head = [&](const mx::array& x) { return mx::reshape(x, {q.shape(0), q.shape(1), queries, -1}, s); };
  auto wide = [&](const mx::array& x) { return mx::astype(x, mx::float32, s); };
  mx::array scaled = mx::multiply(wide(q), mx::array(scale), s);
  mx::array scores = by_head(mx::matmul(stacked(scaled), mx::swapaxes(wide(k), 2, 3, s), s));
  auto shown = mask;
  if (is_causal) {
    mx::array last_seen = mx::expand_dims(mx::arange(keys - queries, keys, s), 1, s);
    shown = mx::less_equal(mx::arange(keys, s), last_seen, s);
  }
  if (shown) {
    const mx::array hidden(std::numeric_limits<float>::lowest());
    scores = shown->dtype() == mx::bool_ ? mx::where(*shown, scores, hidden, s) : mx::add(scores, wide(*shown), s);
  }
  if (sinks) {
    mx::array column = mx::reshape(wide(*sinks), {-1, 1, 1}, s);
    scores = mx::concatenate({scores, mx::broadcast_to(column, {q.shape(0), q.shape(1), queries, 1}, s)}, 3, s);
  }
  mx::array weights = mx::astype(cut(softmax(s, scores, 3), 3, 0, keys, s), v.dtype(), s);
  return by_head(mx::matmul(stacked(weights), v, s));
}

}  // namespace pomona::mlx
