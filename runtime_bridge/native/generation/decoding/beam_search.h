// Beam search, with the scores and the stopping rules of transformers.
#pragma once

#include "generation/decoding/decoder.h"
#include "generation/decoding/plan.h"

namespace pomona::generation {

// `logits` are those that follow the prompt. The whole search runs before it gives the first token.
std::unique_ptr<Search> beam_search(Decoder& decoder, const Plan& plan, Logits logits);

}  // namespace pomona::generation
