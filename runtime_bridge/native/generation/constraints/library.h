// What the engine asks of the host's grammar library, which is xgrammar in both Python and Swift.
#pragma once

#include <memory>
#include <string>

#include "generation/tokens.h"

namespace pomona::generation {

inline constexpr int64_t kGrammarCacheBytes = 64 << 20;  // For the compiled grammars of one model.

// The state of one text in a grammar.
class Matcher {
 public:
  virtual ~Matcher() = default;

  // Sets bit `id % 32` of word `id / 32` for each token that may come next.
  virtual void fill_mask(std::span<int32_t> mask) = 0;
  virtual bool accept(Token token) = 0;
  // The bytes that have to come next.
  virtual std::string forced_text() = 0;
};

// Several threads may call it at once. It has to outlive its matchers.
class GrammarCompiler {
 public:
  virtual ~GrammarCompiler() = default;

  virtual std::unique_ptr<Matcher> matcher(const std::string& ebnf) const = 0;
};

}  // namespace pomona::generation
