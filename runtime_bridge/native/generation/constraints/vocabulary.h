// A model's tokens as the bytes that a grammar sees, with the host's compiler for them.
#pragma once

#include <array>

#include "generation/text/tokenizer.h"

namespace pomona::generation {

class Engine;

// A bit for each token, as `Matcher::fill_mask` writes it.
using Mask = std::vector<int32_t>;

// Where a text stands in UTF-8: between characters, or before the bytes that one still needs.
enum class Utf8State : uint8_t { kWhole, kNeeds1, kNeeds2, kNeeds3, kAfterE0, kAfterED, kAfterF0, kAfterF4, kInvalid };

Utf8State state_after(Utf8State state, std::string_view bytes);

class Vocabulary {
 public:
  explicit Vocabulary(const Engine& engine);

  // There are none for a stop token, or for a special token that is no part of the model's format.
  const std::string& bytes(Token token) const { return tokens_.at(token); }
  size_t size() const { return tokens_.size(); }
  bool is_sentencepiece() const { return is_sentencepiece_; }

  // The tokens that keep a text valid UTF-8. xgrammar also lets through some bytes that no decoder takes.
  const Mask& valid_after(Utf8State state) const { return valid_after_.at(size_t(state)); }

  std::unique_ptr<Matcher> matcher(const std::string& ebnf) const;

 private:
  std::vector<std::string> tokens_;
  bool is_sentencepiece_;
  std::array<Mask, size_t(Utf8State::kInvalid)> valid_after_;
  std::unique_ptr<GrammarCompiler> compiler_;
};

}  // namespace pomona::generation
