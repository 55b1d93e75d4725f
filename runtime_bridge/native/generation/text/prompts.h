// A prompt as token ids: a text, or messages through the chat template.
#pragma once

#include "generation/options.h"
#include "generation/text/tokenizer.h"

namespace pomona::generation {

// A JSON list of messages, as transformers takes them: [{"role": "user", "content": "Hello"}].
struct Messages {
  std::string json;
  bool may_have_images = false;  // As parts of the type "image".
};

// It gets the tokenizer's special tokens, but no second BOS if it starts with one, as a rendered template does.
Tokens encode_text(const Tokenizer& tokenizer, const StoredTokenizer& stored, const std::string& text);

// Where a prompt leaves the model's reasoning.
enum class Reasoning { kNone, kPossible, kOpen, kClosed };

struct EncodedPrompt {
  Tokens tokens;
  size_t reusable_prefix;  // How many of them the conversation's next prompt is likely to start with.
  Reasoning reasoning = Reasoning::kNone;
  size_t earlier_calls = 0;  // The tool calls that the conversation holds.
};

// The conversation, up to where the assistant's answer starts. Finding the reusable prefix takes a second rendering.
EncodedPrompt encode_chat(const Tokenizer& tokenizer, const StoredTokenizer& stored, const Messages& messages,
                          const ChatOptions& options, bool finds_reusable_prefix);

}  // namespace pomona::generation
