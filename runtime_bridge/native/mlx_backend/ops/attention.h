// Attention with scores in float32, as eager has them, and with as little as can be of a KV cache widened for that.
#pragma once

#include <optional>

#include "mlx_backend/streams.h"

namespace pomona::mlx {

struct Attention {
  mx::Stream stream;
  mx::array q, k, v;  // Each is [batch, heads, tokens, width].
  float scale;
  bool is_causal;  // Aligned so that the last query sees all keys.
  std::optional<mx::array> mask, sinks;

  // As one kernel, if MLX has one for the shapes. Its own fallback would keep the scores in half precision.
  std::optional<mx::array> fused() const;
  // A few queries at a time, if that reaches the kernel. A draft needs it when many heads share their keys.
  std::optional<mx::array> fused_in_parts() const;
  // Only the keys are widened.
  mx::array written_out() const;

 private:
  Attention part(int first, int end) const;
};

}  // namespace pomona::mlx
