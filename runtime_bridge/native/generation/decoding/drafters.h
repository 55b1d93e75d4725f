// Drafters propose the next tokens for speculative decoding, so that one forward pass can accept several.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "generation/tokens.h"

namespace pomona::generation {

class Decoder;

// For each token of a text `acceptance` comes first, then perhaps `draft`, and `observe` once the token is known.
class Drafter {
 public:
  virtual ~Drafter() = default;

  // What the cost model files its drafting time under.
  virtual std::string name() const = 0;

  // For up to `count` tokens, the probability that each is accepted if those before it are.
  virtual std::vector<double> acceptance(TokenSpan text, size_t count) = 0;

  virtual Tokens draft(TokenSpan text, size_t count) = 0;

  // If not 0, it makes this many tokens however few are asked for, and `acceptance` then knows how sure it is of each.
  // A second `draft` for the same text costs nothing.
  virtual size_t block_length() const { return 0; }

  // `text` has a new last token. `proposed` is what this drafter had in its place, if it had been asked.
  virtual void observe(TokenSpan text, std::optional<Token> proposed) = 0;
};

using Drafters = std::vector<std::unique_ptr<Drafter>>;

// How often a kind of draft token has been accepted lately.
class AcceptanceRate {
 public:
  explicit AcceptanceRate(double prior) : prior_(prior) {}

  double value() const { return (accepted_ + prior_ * kPriorWeight) / (all_ + kPriorWeight); }

  // With no outcome the old ones only count for less, so that a drafter which was given up is tried again.
  void observe(std::optional<bool> is_accepted) {
    const double decay = is_accepted.has_value() ? kDecay : kIdleDecay;
    accepted_ = accepted_ * decay + is_accepted.value_or(false);
    all_ = all_ * decay + is_accepted.has_value();
  }

 private:
  static constexpr double kPriorWeight = 4, kDecay = 0.97, kIdleDecay = 0.99;
  double prior_, accepted_ = 0, all_ = 0;
};

// Prompt lookup: the text goes on as it did where its ending last occurred.
std::unique_ptr<Drafter> prompt_lookup(TokenSpan prompt);

// The file's own draft head. `decoder` outlives it.
std::unique_ptr<Drafter> draft_head(Decoder& decoder);

// Another model's likeliest tokens, among the first `vocabulary`.
std::unique_ptr<Drafter> draft_model(std::string name, std::shared_ptr<Decoder> decoder, size_t vocabulary);

}  // namespace pomona::generation
