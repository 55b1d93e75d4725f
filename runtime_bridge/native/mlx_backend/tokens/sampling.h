// Samples a language model's next token on the device. generation/decoding/sampling.h does the same on the host.
#pragma once

#include "generation/decoding/sampling.h"
#include "mlx_backend/streams.h"

namespace pomona::mlx {

using generation::Noise;
using generation::Sampling;

// An index into `logits`, which have one axis. `seen` are the tokens that the penalty is for.
mx::array sample(mx::Stream stream, mx::array logits, const mx::array& seen, const Sampling& sampling, Noise noise);

}  // namespace pomona::mlx
