// One window of audio through Whisper's encoder: whether anybody speaks, in which language, and how the answer starts.
#pragma once

#include "generation/answer.h"
#include "generation/speech/features.h"

namespace pomona::generation {

// Fails unless there are samples, and all are finite.
void require_audio(std::span<const float> samples);

// What is known of a window from its first decoder step.
struct WindowInfo {
  bool predicts_no_speech;  // By its no-speech token, which is also likely for some short or faint speech.
  bool is_silent;           // It predicts that, and the sound is not like speech either.
  std::optional<Token> language;
};

// Runs the encoder on the window that starts at the sample `start`.
WindowInfo encode_window(const Engine& engine, Decoder& decoder, const Features& features,
                         std::span<const float> samples, size_t start);

Request window_request(const Engine& engine, std::optional<Token> language, bool has_timestamps);

// Both of those for a recording of at most one window. The answer to silence is just the stop token.
Request single_window_request(const Engine& engine, Decoder& decoder, std::span<const float> samples);

}  // namespace pomona::generation
