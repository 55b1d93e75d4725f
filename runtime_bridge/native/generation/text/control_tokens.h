// Keeps the control tokens that a user's text spells out from being encoded as those tokens, so none can open a turn.
#pragma once

#include "generation/text/json_value.h"
#include "generation/text/tokenizer.h"

namespace pomona::generation {

// `mark` puts a marker inside each token before the template is rendered, and `encode` splits the prompt there.
class ControlTokenGuard {
 public:
  // The marker is a character that `request` does not hold, so guards of one request share it.
  ControlTokenGuard(const TokenTexts& tokens, std::string_view request);

  // Marks each text within `value`, keys too.
  void mark(Json& value) const;

  Tokens encode(const Tokenizer& tokenizer, std::string_view rendered) const;

 private:
  std::string marked(std::string_view text, bool may_go_on) const;
  size_t token_length_at(std::string_view text) const;
  bool starts_a_token(std::string_view text) const;

  const TokenTexts& tokens_;
  size_t longest_ = 0;
  std::string marker_, escaped_marker_;  // The second is how `tojson(ensure_ascii=True)` writes it.
};

}  // namespace pomona::generation
