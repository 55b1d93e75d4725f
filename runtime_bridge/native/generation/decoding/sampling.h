// Samples the next token from logits that the host has. mlx_backend/tokens/sampling.h does the same on the GPU.
#pragma once

#include <optional>

#include "generation/tokens.h"

namespace pomona::generation {

struct Sampling {
  static constexpr float kLeastTemperature = 1e-6f;
  // A token this far below the likeliest is never drawn in practice, and its weight would be a slow subnormal number.
  static constexpr float kLeastScore = -30;

  float temperature = 0;
  int64_t top_k = 0;  // 0 keeps all.
  float top_p = 1, min_p = 0;
  float repetition_penalty = 1;  // On the host it is a logit rule.

  bool is_greedy() const { return temperature < kLeastTemperature; }
};

// A token of an answer. The log-probabilities are there only if they were asked for.
struct Sampled {
  Token token;
  float logprob = 0;
  std::vector<std::pair<Token, float>> top_logprobs = {};
};

[[noreturn]] void fail_not_finite();
// Of the model's own logits, in which -inf is allowed.
void require_finite(std::span<const float> logits);

Token argmax(std::span<const float> logits);
float log_sum_exp(std::span<const float> logits);
// The `count` largest, in falling order, without those that are -inf.
std::vector<std::pair<Token, float>> largest(std::span<const float> logits, size_t count);

// The random numbers for the token at `index` of an answer, one for each token of the vocabulary. They depend on
// nothing else, so neither pipelining nor speculative decoding changes a seed's tokens.
class Noise {
 public:
  Noise(uint64_t seed, size_t index) : key_(split_mix(split_mix(seed, 0), index)) {}

  // In (0, 1).
  float uniform(size_t token) const { return (float(uint32_t(split_mix(key_, token))) + 0.5f) * 0x1.fffffep-33f; }

 private:
  // The output at `index` of SplitMix64.
  static uint64_t split_mix(uint64_t seed, uint64_t index) {
    uint64_t x = seed + (index + 1) * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  uint64_t key_;
};

// By the Gumbel-max trick, with which a rounding error in the logits matters only at a near tie. With one draw from
// the cumulative distribution, the errors of all tokens would add up, and often move it to a neighbour.
Token sample(std::span<const float> logits, const Sampling& sampling, Noise noise);

// `token` with its log-probability, and with those of the `top_count` likeliest if that is set.
Sampled with_logprobs(Token token, std::span<const float> logits, std::optional<size_t> top_count);

}  // namespace pomona::generation
