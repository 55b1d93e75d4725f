// Whisper's timestamp tokens: the logit rule that keeps them in order, and the segments that they mark.
#pragma once

#include "generation/decoding/rules.h"

namespace pomona::generation {

// `end_of_text` is the first special token. The answer starts after `prompt_length` tokens.
std::unique_ptr<LogitRule> timestamp_rule(const Speech& speech, Token end_of_text, size_t prompt_length);

// Places are in samples from the window's start.
struct TimedTokens {
  size_t start, end;
  Tokens tokens;
};

struct WindowSegments {
  std::vector<TimedTokens> segments;
  size_t finished;  // How much of the window is done with. One that ends inside a segment is read again from its start.
};

WindowSegments split_at_timestamps(const Speech& speech, TokenSpan answer);

}  // namespace pomona::generation
