#include "generation/speech/transcriber.h"

#include "generation/decoding/decoder.h"
#include "generation/speech/silence.h"
#include "generation/speech/timestamps.h"
#include "generation/speech/window.h"

namespace pomona::generation {
namespace {

std::string trimmed(std::string text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.erase(text.find_last_not_of(kSpace) + 1);
  return text.erase(0, text.find_first_not_of(kSpace));
}

// A language has a code and one or more names, which are longer. An English-only model lists none.
std::string code_of(const Speech& speech, std::optional<Token> language) {
  std::string code;
  for (const auto& [name, token] : speech.languages) {
    if (token == language && (code.empty() || name.size() < code.size())) code = name;
  }
  return code.empty() ? "en" : code;
}

std::optional<Token> language_called(const Engine& engine, const std::string& given) {
  const Speech& speech = *engine.speech();
  std::string name = trimmed(given);
  for (char& letter : name) letter += letter >= 'A' && letter <= 'Z' ? 'a' - 'A' : 0;
  if (speech.languages.contains(name)) return speech.languages.at(name);
  if (speech.languages.empty() && (name == "en" || name == "english")) return std::nullopt;
  std::set<std::string> codes;
  for (const auto& [other, token] : speech.languages) codes.insert(code_of(speech, token));
  fail(engine.name(), " knows no language ", written(given), ". It has ",
       codes.empty() ? "en" : joined(codes, ", ", std::identity()), ".");
}

}  // namespace

const Speech& require_speech(const Engine& engine) {
  if (engine.speech()) return *engine.speech();
  const std::string& task = engine.task().name;
  fail(engine.name(), " is not a Whisper model", task.empty() ? "" : ": it is for " + task, ".");
}

Transcriber::Transcriber(Engine engine, std::vector<float> samples, const std::optional<std::string>& language)
    : engine_(std::move(engine)),
      speech_(require_speech(engine_)),
      samples_(std::move(samples)),
      language_(language ? language_called(engine_, *language) : speech_.language_id) {
  engine_.tokenizer();
  require_audio(samples_);
}

std::optional<Segment> Transcriber::next() try {
  while (!is_cancelled_ && given_ == segments_.size() &&
         start_ + speech_.hop <= std::max(samples_.size(), speech_.hop)) {
    start_ += read_window();
  }
  if (is_cancelled_ || given_ == segments_.size()) return std::nullopt;
  return segments_[given_++];
} catch (const Cancelled&) {
  return std::nullopt;
} catch (...) {
  cancel();
  throw;
}

// Returns how many samples it has finished with.
size_t Transcriber::read_window() {
  if (leading_silence(std::span(samples_).subspan(start_)) >= std::min(speech_.window, samples_.size() - start_)) {
    return speech_.window;
  }
  const auto decoder = engine_.borrow_decoder();
  decoder->is_cancelled = &is_cancelled_;
  if (!features_) features_ = features_of(decoder->model(), speech_, samples_);
  const auto answer = generate(*decoder, encode(*decoder));
  if (!answer) return speech_.window;
  auto [segments, finished] = split_at_timestamps(speech_, *answer);
  auto seconds = [&](size_t place) {
    return double(std::min(start_ + place, samples_.size())) / speech_.sampling_rate;
  };
  for (auto& [first, last, tokens] : segments)
    segments_.push_back({seconds(first), seconds(last), decode(tokens), tokens});
  return finished;
}

// A window that is mostly silence has too little speech to tell the language by. The one from where it starts has more.
WindowInfo Transcriber::encode(Decoder& decoder) {
  const size_t onset = start_ + leading_silence(std::span(samples_).subspan(start_));
  const bool looks_ahead = !language_ && !speech_.languages.empty() && onset > start_ + speech_.window / 2 &&
                           start_ + speech_.window + speech_.hop <= samples_.size();
  const auto later = looks_ahead ? encode_window(engine_, decoder, *features_, samples_, onset).language : std::nullopt;
  WindowInfo info = encode_window(engine_, decoder, *features_, samples_, start_);
  info.language = language_ ? language_ : later ? later : info.language;
  return info;
}

// The window's tokens, or none if nobody speaks. Only a window with speech decides the language.
std::optional<Tokens> Transcriber::generate(Decoder& decoder, const WindowInfo& info) {
  if (info.is_silent) return std::nullopt;
  Options options;
  options.max_tokens = engine_.decoding().max_new_tokens.value_or(engine_.decoding().context);
  options.speculate = false;
  if (engine_.decoding().beams.count == 1) options.temperature = 0;
  if (info.predicts_no_speech) options.logprobs = 0;
  const bool has_timestamps = speech_.has_timestamps || samples_.size() >= speech_.window + speech_.hop;
  Answer answer(engine_, decoder, window_request(engine_, info.language, has_timestamps), options);
  Tokens tokens;
  double logprob = 0;
  while (!answer.stopped_by()) {
    check_interruption();
    if (is_cancelled_) throw Cancelled();
    const Sampled sampled = answer.next();
    tokens.push_back(sampled.token);
    logprob += sampled.logprob;
  }
  if (info.predicts_no_speech && logprob / tokens.size() < speech_.logprob_threshold) return std::nullopt;
  if (contains(engine_.decoding().stop_ids, tokens.back())) tokens.pop_back();
  language_ = info.language;
  return tokens;
}

std::string Transcriber::decode(TokenSpan tokens) const {
  return engine_.tokenizer().decode(engine_.stored_tokenizer().without_special(tokens));
}

Transcription Transcriber::result() const {
  Tokens all;
  for (const Segment& segment : segments_) all.insert(all.end(), segment.tokens.begin(), segment.tokens.end());
  return {trimmed(decode(all)), code_of(speech_, language_), double(samples_.size()) / speech_.sampling_rate,
          segments_};
}

}  // namespace pomona::generation
