#include "generation/speech/window.h"

#include <cmath>

#include "generation/calls.h"
#include "generation/decoding/decoder.h"
#include "generation/speech/silence.h"
#include "generation/speech/timestamps.h"

namespace pomona::generation {
namespace {

Token end_of_text(const Engine& engine) {
  const Tokens& stop_ids = engine.decoding().stop_ids;
  if (stop_ids.empty()) fail(engine.name(), " names no token that ends a text.");
  return std::ranges::min(stop_ids);
}

float no_speech_probability(const Engine& engine, std::span<const float> logits) {
  for (const auto& [token, text] : engine.stored_tokenizer().special_tokens) {
    if ((text == "<|nospeech|>" || text == "<|nocaptions|>") && size_t(token) < logits.size()) {
      return std::exp(logits[token] - log_sum_exp(logits));
    }
  }
  return 0;
}

std::optional<Token> likeliest_language(const Speech& speech, std::span<const float> logits) {
  std::optional<Token> best;
  for (const auto& [name, token] : speech.languages) {
    if (size_t(token) < logits.size() && (!best || logits[token] > logits[*best])) best = token;
  }
  return best;
}

}  // namespace

void require_audio(std::span<const float> samples) {
  if (samples.empty()) fail("The audio has no samples.");
  if (!std::ranges::all_of(samples, [](float x) { return std::isfinite(x); })) {
    fail("The audio has samples that are not finite.");
  }
}

WindowInfo encode_window(const Engine& engine, Decoder& decoder, const Features& features,
                         std::span<const float> samples, size_t start) {
  const Encoding& encoding = *engine.task().encoding;
  const Speech& speech = *encoding.speech;
  const Signature* signature = engine.model().signature(kEncodeMethod);
  const Shape shape{1, int64_t(features.bins), int64_t(encoding.length)};
  const std::string dtype = signature ? signature->inputs.at(0).dtype : "float32";
  decoder.encode({tensor_of(features.slice(start / speech.hop, encoding.length), shape, dtype)});
  Logits logits = decoder.read(Tokens{encoding.start_id});
  require_finite(logits.row(0));
  const auto window = samples.subspan(start, std::min(speech.window, samples.size() - start));
  const bool doubts = no_speech_probability(engine, logits.row(0)) > speech.no_speech_threshold;
  const bool is_silent =
      leading_silence(window) == window.size() || (doubts && is_steady(window, speech.sampling_rate));
  return {doubts, is_silent, likeliest_language(speech, logits.row(0))};
}

Request window_request(const Engine& engine, std::optional<Token> language, bool has_timestamps) {
  const Speech& speech = *engine.speech();
  Request request{{engine.task().encoding->start_id}};
  if (language) request.prompt.push_back(*language);
  if (speech.task_id) request.prompt.push_back(*speech.task_id);
  if (has_timestamps) {
    request.rules.push_back(timestamp_rule(speech, end_of_text(engine), request.prompt.size()));
  } else {
    request.prompt.push_back(speech.no_timestamps_id);
  }
  return request;
}

Request single_window_request(const Engine& engine, Decoder& decoder, std::span<const float> samples) {
  const Speech& speech = *engine.speech();
  const WindowInfo info = encode_window(engine, decoder, features_of(decoder.model(), speech, samples), samples, 0);
  Request request = window_request(engine, speech.language_id ? speech.language_id : info.language, false);
  if (info.is_silent) request.rules.push_back(forcing(end_of_text(engine), request.prompt.size()));
  return request;
}

}  // namespace pomona::generation
