// Token ids and logits, which all parts of the engine exchange.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace pomona::generation {

using Token = int64_t;
using Tokens = std::vector<Token>;
using TokenSpan = std::span<const Token>;

struct Matrix {
  std::vector<float> values;
  size_t columns = 0;

  size_t rows() const { return values.empty() ? 0 : values.size() / columns; }
  std::span<float> row(size_t index) { return {values.data() + index * columns, columns}; }
};

// What a forward pass gives: for each position, a row with the logits of the token that follows it.
using Logits = Matrix;

inline bool contains(TokenSpan tokens, Token token) { return std::ranges::find(tokens, token) != tokens.end(); }

inline size_t common_prefix_length(TokenSpan first, TokenSpan second) {
  return std::mismatch(first.begin(), first.end(), second.begin(), second.end()).first - first.begin();
}

}  // namespace pomona::generation
