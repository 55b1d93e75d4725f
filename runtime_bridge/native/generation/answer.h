// One answer on token ids: from the caller's options and the model's settings to its tokens, and why they ended.
#pragma once

#include "generation/decoding/drafters.h"
#include "generation/decoding/plan.h"
#include "generation/engine.h"
#include "generation/options.h"

namespace pomona::generation {

// What an answer starts from.
struct Request {
  Tokens prompt;               // For an encoder-decoder, the tokens that the decoder starts with.
  size_t reusable_prefix = 0;  // How many of them a later prompt is likely to start with.
  Tokens source = {};          // An encoder's tokens.
  LogitRules rules = {};       // They apply after the model's own.
  Drafters drafters = {};      // Those that go with `rules`.
};

class Answer {
 public:
  // Runs the prefill. `decoder` has to outlive the answer, and an encoder-decoder's must have read its source.
  Answer(const Engine& engine, Decoder& decoder, Request request, const Options& options);

  // Only until it has ended.
  Sampled next();

  // "stop token", "max tokens" or "end of context", or null while it goes on.
  const char* stopped_by() const { return stopped_by_; }

 private:
  const Decoding& decoding_;
  size_t length_, end_;
  bool ends_at_max_tokens_;
  std::unique_ptr<Search> search_;
  const char* stopped_by_ = nullptr;
};

// Fails if the options do not suit the model, so that this shows before anything runs.
void validate(const Options& options, const Engine& engine);

}  // namespace pomona::generation
