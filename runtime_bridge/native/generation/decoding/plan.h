// How one answer is decoded, once the caller's options and the model's settings have been put together.
#pragma once

#include "generation/decoding/rules.h"
#include "generation/decoding/sampling.h"

namespace pomona::generation {

struct Plan {
  Tokens prompt;
  size_t end;  // The most tokens of the prompt and the answer together.
  LogitRules rules;
  Sampling sampling;
  uint64_t seed;
  std::optional<size_t> top_logprobs;  // Not set if no log-probabilities are wanted.
  std::optional<size_t> num_draft_tokens;
  Beams beams;
};

// A way to search for an answer. The caller stops asking after a stop token, and at the plan's end.
class Search {
 public:
  virtual ~Search() = default;
  virtual Sampled next() = 0;
};

}  // namespace pomona::generation
