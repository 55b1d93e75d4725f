// Chooses a language model's next token on the device. tasks/sampling.py does the same for logits that the host has.
#pragma once

#include "mlx_backend/streams.h"

namespace pomona::mlx {

struct Sampling {
  float temperature;  // At 0 the likeliest token is taken.
  int top_k;          // 0 keeps all.
  float top_p, repetition_penalty;
  float draw;  // Uniform, from 0 to 1.
};

// An index into `logits`, which have one axis. `seen` are the tokens that the penalty is for.
mx::array choose(mx::Stream stream, mx::array logits, const mx::array& seen, const Sampling& sampling);

}  // namespace pomona::mlx
