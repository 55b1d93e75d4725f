// Generates an answer token by token, as the host pulls: the engine's main entry.
#pragma once

#include <atomic>
#include <variant>

#include "generation/answer.h"
#include "generation/images/feed.h"
#include "generation/text/prompts.h"
#include "generation/text/response.h"

namespace pomona::generation {

// Mono audio at the model's sampling rate.
using Samples = std::vector<float>;

// A text or token ids are continued, and messages are answered. An encoder-decoder's prompt is its source.
using Prompt = std::variant<std::string, Tokens, Messages, Samples>;

// A new token, and the text that has become certain with it.
struct Step : ResponseText {
  Token token;
};

// docs/language.md explains each field.
struct Generation : ResponseText {
  std::string content;              // The text as a conversation's history should hold it.
  std::optional<std::string> json;  // The text, if it is a whole value of the schema.
  std::vector<ToolCall> tool_calls;
  std::vector<Sampled> tokens;
  bool has_logprobs = false;
  size_t prompt_tokens = 0, reused_tokens = 0, passes = 0;
  std::optional<std::string> stopped_by;  // Not set until it has ended by itself.
  double prefill_seconds = 0, decode_seconds = 0;
};

// For one thread at a time, apart from `cancel`.
class Stream {
 public:
  // Checks the options and encodes the prompt. Nothing runs until `next`.
  Stream(Engine engine, Prompt prompt, Options options = {});
  ~Stream();

  // Blocks until there is another token. There is none once the answer has ended, failed or been cancelled.
  std::optional<Step> next();

  // A `next` that is under way returns after its current forward pass.
  void cancel() { is_cancelled_ = true; }

  // What has come so far.
  Generation result() const;

 private:
  void start();
  Step step();
  void close();

  Engine engine_;
  std::optional<Engine> draft_;
  Options options_;
  Request request_;
  std::optional<Samples> samples_;
  std::optional<ImageLayout> images_;
  std::optional<Response> response_;
  std::shared_ptr<Decoder> decoder_;
  std::optional<Answer> answer_;
  Generation result_;
  std::atomic<bool> is_cancelled_ = false;
  bool is_closed_ = false;
};

}  // namespace pomona::generation
