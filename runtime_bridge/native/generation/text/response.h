// An answer's tokens as text: up to a stop string, and with a chat model's reasoning apart from the rest.
#pragma once

#include "generation/text/scanner.h"

namespace pomona::generation {

struct ResponseText {
  std::string text, reasoning;
};

class Response {
 public:
  // How the answer relates to the tokens before it.
  enum class Kind {
    kContinuation,  // It goes on from them.
    kChat,          // It is a message that the chat template has opened.
    kStandalone,    // It is a text of its own, as an encoder-decoder's is.
  };

  Response(const Tokenizer& tokenizer, const StoredTokenizer& stored, TokenSpan prompt, Kind kind,
           std::vector<std::string> stop_strings);

  // Each returns what is new. Neither may be called once a stop string has come.
  ResponseText add(Token token) { return read(detokenizer_.add(token), false); }
  ResponseText finish() { return read(detokenizer_.finish(), true); }

  bool has_met_stop_string() const { return has_met_stop_string_; }
  const ResponseText& all() const { return all_; }

  // The text for a conversation's history. It keeps the special tokens between its parts, which may tell them apart.
  std::string content() const;

 private:
  ResponseText read(const Symbols& symbols, bool is_last);
  void append(const Symbols& symbols, ResponseText& added);

  Detokenizer detokenizer_;
  Scanner stops_;
  std::vector<std::pair<std::string, Section>> markers_;
  Scanner sections_;
  Section section_ = Section::kText;
  bool skips_space_ = false;  // The white space around a marker belongs to the format.
  std::string held_space_;
  bool has_met_stop_string_ = false;
  ResponseText all_;
  Symbols content_;
};

}  // namespace pomona::generation
