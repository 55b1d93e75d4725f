// The operations that are one kernel on Metal, with eager's accuracy on any stream.
#pragma once

#include <optional>

#include "mlx_backend/streams.h"

namespace pomona::mlx {

using MaybeArray = std::optional<mx::array>;

mx::array exp(mx::Stream stream, mx::array x);
mx::array erf(mx::Stream stream, mx::array x);
mx::array one_plus_erf(mx::Stream stream, mx::array x);
mx::array sigmoid(mx::Stream stream, mx::array x);
mx::array softmax(mx::Stream stream, mx::array x, int axis);
mx::array rms_norm(mx::Stream stream, mx::array x, MaybeArray weight, float eps);
mx::array layer_norm(mx::Stream stream, mx::array x, MaybeArray weight, MaybeArray bias, float eps);
// `x` is [tokens, heads, 1, width], with one offset for each token.
mx::array rope(mx::Stream stream, mx::array x, int dims, mx::array offsets, mx::array periods);
mx::array attention(mx::Stream stream, mx::array q, mx::array k, mx::array v, float scale, bool causal,
                    MaybeArray mask);
// `sinks` has one more score for each head, whose weight goes to no value.
mx::array attention_with_sinks(mx::Stream stream, mx::array q, mx::array k, mx::array v, float scale, bool causal,
                               MaybeArray mask, MaybeArray sinks);
// Without biases, the weights are MXFP4.
mx::array quantized_matmul(mx::Stream stream, mx::array x, mx::array packed, mx::array scales, MaybeArray biases,
                           int group, int bits);

}  // namespace pomona::mlx
