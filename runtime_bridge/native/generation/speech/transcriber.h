// Speech to text with Whisper, one window after another.
#pragma once

#include <atomic>

#include "generation/engine.h"
#include "generation/speech/features.h"

namespace pomona::generation {

struct WindowInfo;

struct Segment {
  double start, end;  // In seconds.
  std::string text;
  Tokens tokens;  // Without timestamps.
};

struct Transcription {
  std::string text;
  std::string language;  // Its code, such as "en".
  double seconds;
  std::vector<Segment> segments;
};

// A long recording is read with timestamps, and each window starts where the last whole segment ended.
// It is for one thread at a time, apart from `cancel`.
class Transcriber {
 public:
  // The samples are mono, at the model's rate. `language` is a code or a name. By default it is the model's own
  // setting, or else is detected.
  Transcriber(Engine engine, std::vector<float> samples, const std::optional<std::string>& language = std::nullopt);

  // Blocks until there is another segment. There is none once the audio has ended, or after a failure or `cancel`.
  std::optional<Segment> next();

  void cancel() { is_cancelled_ = true; }

  // What has come so far.
  Transcription result() const;

 private:
  size_t read_window();
  WindowInfo encode(Decoder& decoder);
  std::optional<Tokens> generate(Decoder& decoder, const WindowInfo& info);
  std::string decode(TokenSpan tokens) const;

  Engine engine_;
  const Speech& speech_;
  std::vector<float> samples_;
  std::optional<Token> language_;
  std::optional<Features> features_;
  size_t start_ = 0;  // Of the next window, in samples.
  std::vector<Segment> segments_;
  size_t given_ = 0;
  std::atomic<bool> is_cancelled_ = false;
};

// Fails, and says what the file is instead, unless it is Whisper.
const Speech& require_speech(const Engine& engine);

}  // namespace pomona::generation
