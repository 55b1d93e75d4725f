// Attention that holds the scores of only a few queries at a time.

#include <mlx/ops.h>

#include <algorithm>
#include <limits>

#include "mlx_backend/cpu/kernels.h"
#include "mlx_backend/cpu/launch.h"
#include "mlx_backend/cpu/rows.h"

namespace pomona::mlx::cpu {
namespace {

bool fit_together(const mx::array& q, const mx::array& k, const mx::array& v) {
  auto fits = [&](const mx::array& x) { return x.ndim() == 4 && x.size() && x.dtype() == q.dtype(); };
  return fits(q) && fits(k) && fits(v) && std::equal(k.shape().begin(), k.shape().end() - 1, v.shape().begin()) &&
         q.shape(0) == k.shape(0) && q.shape(1) % k.shape(1) == 0 && q.shape(3) == k.shape(3);
}

// The inputs are q, k, v and perhaps a mask with the shape of the scores. If `causal`, the last query sees all keys.
void attend(const Arrays& inputs, float* result, int width, float scale, bool causal) {
  constexpr int kMostQueries = 64;
  constexpr float kHidden = std::numeric_limits<float>::lowest();  // As in MLX.
  const mx::array &q = inputs[0], &k = inputs[1];
  bool has_mask = inputs.size() > 3, is_bool = inputs.back().dtype() == mx::bool_;
  Rows queries(q), all_keys(k), all_values(inputs[2]), mask(inputs.back());
  int length = k.shape(2), rows = q.shape(2);
  size_t group = q.size() / q.shape(3) / k.shape(0) / k.shape(1);  // The queries that share one head of keys.
  Scratch scratch;
  for (size_t head = 0; head < size_t(k.shape(0)) * k.shape(1); ++head) {
    Matrix keys = all_keys.block(head * length, length), values = all_values.block(head * length, length);
    for (size_t first = head * group, end = first + group, count; first < end; first += count) {
      count = std::min<size_t>(kMostQueries, causal ? rows - first % rows : end - first);
      int seen = keys.rows = values.rows = causal ? length - rows + first % rows + count : length;
      float* scores = scratch(count * length);
      multiply(queries.block(first, count), keys.transposed(), scores, seen, scale);
      for (size_t row = 0; row < count; ++row) {
        float* each = scores + row * seen;
        if (causal) std::fill(each + seen - count + row + 1, each + seen, kHidden);
        if (const float* given = has_mask ? mask[first + row] : nullptr) {
          for (int i = 0; i < seen; ++i) each[i] = !is_bool ? each[i] + given[i] : given[i] ? each[i] : kHidden;
        }
        softmax_of(each, each, seen);
      }
      multiply({scores, int(count), seen, seen}, values, result + first * width, width);
    }
  }
}

}  // namespace

MaybeArray attention(mx::Stream stream, mx::array q, mx::array k, mx::array v, float scale, bool causal,
                     MaybeArray mask) {
  if (!has_kernel(stream, q) || !can_multiply() || !fit_together(q, k, v) || (causal && q.shape(2) > k.shape(2)) ||
      (mask && mask->dtype() != mx::bool_ && mask->dtype() != q.dtype())) {
    return std::nullopt;
  }
  Arrays inputs = {q, k, v};
  if (mask) inputs.push_back(mx::broadcast_to(*mask, {q.shape(0), q.shape(1), q.shape(2), k.shape(2)}, stream));
  auto kernel = [=](const Arrays& inputs, float* result, size_t, int width) {
    attend(inputs, result, width, scale, causal);
  };
  return launch(stream, std::move(inputs), kernel, {q.shape(0), q.shape(1), q.shape(2), v.shape(3)});
}

}  // namespace pomona::mlx::cpu
