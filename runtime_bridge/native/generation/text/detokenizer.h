// Turns tokens into text as they come.
#pragma once

#include "generation/text/tokenizer.h"

namespace pomona::generation {

// Decoded text, in which a special token stays one symbol, and all else is a symbol for each byte.
struct Symbol {
  std::string text;
  bool is_special = false;
};
using Symbols = std::vector<Symbol>;

std::string text_of(std::span<const Symbol> symbols, bool keeps_special = false);

class Detokenizer {
 public:
  // The text continues that of `context`, which decides, for one, whether it starts with a space.
  Detokenizer(const Tokenizer& tokenizer, const StoredTokenizer& stored, TokenSpan context, bool tidies_spaces);

  // The text that has become certain. Part of a character is held back, and so is a space that may still be tidied.
  Symbols add(Token token);
  // The rest, with U+FFFD for a character that never became whole.
  Symbols finish();

 private:
  void decode_pending(bool is_last);
  Symbols release(bool is_last);

  const Tokenizer& tokenizer_;
  const StoredTokenizer& stored_;
  bool tidies_spaces_;
  Tokens context_, pending_;  // The last tokens that gave text, and those that have not yet.
  std::string context_text_, held_;
};

}  // namespace pomona::generation
