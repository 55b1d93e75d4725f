// Logit rules: each edits the logits of the next token before it is sampled, as a logits processor of transformers
// does.
#pragma once

#include <memory>

#include "generation/task.h"

namespace pomona::generation {

// A text here is the whole sequence: the prompt, and the answer so far.
class LogitRule {
 public:
  virtual ~LogitRule() = default;

  // Whether it needs the logits that follow a text of that length. If no rule does, the GPU can sample the token.
  virtual bool needs_host_after(size_t length) const { return true; }

  // The token that follows `text` whatever the logits are. It needs no forward pass of its own.
  virtual std::optional<Token> forced(TokenSpan text) { return std::nullopt; }

  virtual void apply(std::span<float> logits, TokenSpan text) = 0;
};

using LogitRules = std::vector<std::unique_ptr<LogitRule>>;

// What a model's rules depend on, beside the text.
struct RuleContext {
  size_t prompt_length, end;  // A text is at most `end` tokens long.
  Tokens source;              // An encoder's input, or else the prompt.
  Tokens stop_ids;
  float repetition_penalty;
};

// A model's own rules, in the order in which transformers applies them.
LogitRules rules_for(const Rules& rules, const RuleContext& context);

// Allows only `token` after a text of that length.
std::unique_ptr<LogitRule> forcing(Token token, size_t length);

}  // namespace pomona::generation
