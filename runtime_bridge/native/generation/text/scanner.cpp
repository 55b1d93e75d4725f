#include "generation/text/scanner.h"

namespace pomona::generation {
namespace {

struct Match {
  size_t length;  // In symbols.
  bool is_whole;  // If not, the text ends inside the pattern.
};

std::optional<Match> match_at_start(std::span<const Symbol> text, std::string_view pattern) {
  size_t length = 0;
  for (; length < text.size() && !pattern.empty(); ++length) {
    const Symbol& symbol = text[length];
    if (pattern.starts_with(symbol.text)) {
      pattern.remove_prefix(symbol.text.size());
    } else if (!symbol.is_special || length == 0) {
      return std::nullopt;
    }
  }
  return Match{length, pattern.empty()};
}

}  // namespace

Scanner::Found Scanner::take(bool is_last) {
  auto cut = [&](size_t at, size_t dropped) {
    Symbols before(held_.begin(), held_.begin() + at);
    held_.erase(held_.begin(), held_.begin() + at + dropped);
    return before;
  };
  size_t certain = held_.size();
  for (size_t at = 0; at < held_.size(); ++at) {
    for (size_t i = 0; i < patterns_.size(); ++i) {
      const auto match = match_at_start(std::span(held_).subspan(at), patterns_[i]);
      if (match && match->is_whole) return {cut(at, match->length), i};
      if (match && !is_last) certain = std::min(certain, at);
    }
  }
  return {cut(certain, 0), std::nullopt};
}

}  // namespace pomona::generation
