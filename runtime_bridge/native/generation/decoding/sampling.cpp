#include "generation/decoding/sampling.h"

#include <cmath>

#include "core/error.h"

namespace pomona::generation {
namespace {

struct Candidate {
  Token token;
  float weight;
};

// In lanes, which a compiler turns into vector instructions.
float maximum(std::span<const float> values) {
  constexpr size_t kLanes = 16;
  float lanes[kLanes];
  std::ranges::fill(lanes, -INFINITY);
  size_t at = 0;
  for (; at + kLanes <= values.size(); at += kLanes) {
    for (size_t i = 0; i < kLanes; ++i) lanes[i] = lanes[i] > values[at + i] ? lanes[i] : values[at + i];
  }
  for (; at < values.size(); ++at) lanes[0] = std::max(lanes[0], values[at]);
  return std::ranges::max(lanes);
}

// The smallest weight among the largest ones that make up `share` of the total.
float least_of_share(std::vector<Candidate> candidates, float share) {
  double total = 0;
  for (auto each : candidates) total += each.weight;
  // Weights so small that they cannot add up to what is dropped need no sorting. Most are.
  const double negligible = (1 - share) * total / candidates.size();
  std::erase_if(candidates, [&](auto each) { return each.weight < std::min(negligible, 1.0); });
  std::ranges::sort(candidates, std::greater(), &Candidate::weight);
  double kept = 0;
  for (auto [token, weight] : candidates) {
    if ((kept += weight) >= share * total) return weight;
  }
  return candidates.back().weight;
}

}  // namespace

void fail_not_finite() { fail("The model's logits are not finite. Export it with a wider dtype."); }

void require_finite(std::span<const float> logits) {
  int is_bad = 0, has_finite = 0;
  for (float logit : logits) is_bad |= !(logit < INFINITY), has_finite |= logit > -INFINITY;
  if (is_bad || !has_finite) fail_not_finite();
}

Token argmax(std::span<const float> logits) {
  auto found = std::ranges::find(logits, maximum(logits));
  if (found == logits.end() || std::isinf(*found)) {
    fail("The logit rules and biases leave no token with a finite logit.");
  }
  return found - logits.begin();
}

float log_sum_exp(std::span<const float> logits) {
  const float top = maximum(logits);
  if (std::isinf(top)) return top;
  double sum = 0;
  for (float logit : logits) sum += logit - top > Sampling::kLeastScore ? std::exp(logit - top) : 0;
  return top + std::log(sum);
}

std::vector<std::pair<Token, float>> largest(std::span<const float> logits, size_t count) {
  std::vector<std::pair<Token, float>> heap;  // Its front is the smallest that is kept.
  auto is_before = [](auto a, auto b) { return a.second > b.second || (a.second == b.second && a.first < b.first); };
  for (size_t token = 0; count && token < logits.size(); ++token) {
    if (logits[token] <= (heap.size() < count ? -INFINITY : heap[0].second)) continue;
    if (heap.size() == count) {
      std::ranges::pop_heap(heap, is_before);
      heap.pop_back();
    }
    heap.emplace_back(token, logits[token]);
    std::ranges::push_heap(heap, is_before);
  }
  std::ranges::sort_heap(heap, is_before);
  return heap;
}

Token sample(std::span<const float> logits, const Sampling& sampling, Noise noise) {
  const Token best = argmax(logits);
  if (sampling.is_greedy()) return best;
  auto score_of = [&](float logit) { return (logit - logits[best]) / sampling.temperature; };
  float least = Sampling::kLeastScore;
  if (0 < sampling.top_k && size_t(sampling.top_k) < logits.size()) {
    least = std::max(least, score_of(largest(logits, sampling.top_k).back().second));
  }
  std::vector<Candidate> candidates;
  for (size_t token = 0; token < logits.size(); ++token) {
    if (float score = score_of(logits[token]); score >= least) candidates.push_back({Token(token), std::exp(score)});
  }
  // The likeliest token weighs 1, so min-p is a bound on the weight.
  const float least_weight =
      std::max(sampling.min_p, sampling.top_p < 1 ? least_of_share(candidates, sampling.top_p) : 0);
  Candidate chosen{best, 0};  // With its weight divided by an exponential draw.
  for (auto [token, weight] : candidates) {
    const float uniform = noise.uniform(token);
    // The exponential draw is at least `uniform`, so few tokens need the logarithm.
    if (weight < least_weight || weight <= chosen.weight * uniform) continue;
    if (const float noisy = weight / -std::log1p(-uniform); noisy > chosen.weight) chosen = {token, noisy};
  }
  return chosen.token;
}

Sampled with_logprobs(Token token, std::span<const float> logits, std::optional<size_t> top_count) {
  if (!top_count) return {token};
  const float total = log_sum_exp(logits);
  Sampled sampled{token, logits[token] - total, largest(logits, *top_count)};
  for (auto& [other, logprob] : sampled.top_logprobs) logprob -= total;
  return sampled;
}

}  // namespace pomona::generation
