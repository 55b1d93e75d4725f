// Finds the first of some patterns in a text that comes piece by piece.
#pragma once

#include "generation/text/detokenizer.h"

namespace pomona::generation {

// A pattern may spell out a special token. If it does not, it matches as though that token were not there.
class Scanner {
 public:
  struct Found {
    Symbols before;
    std::optional<size_t> pattern;  // The index of the one that follows `before`, if one does.
  };

  explicit Scanner(std::vector<std::string> patterns) : patterns_(std::move(patterns)) {}

  void add(const Symbols& symbols) { held_.insert(held_.end(), symbols.begin(), symbols.end()); }

  // The text up to the first match, which is dropped. With no match, what may still start one is held back.
  Found take(bool is_last);

 private:
  std::vector<std::string> patterns_;
  Symbols held_;
};

}  // namespace pomona::generation
