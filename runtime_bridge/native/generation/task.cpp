#include "generation/task.h"

#include <nlohmann/json.hpp>

#include "core/document.h"
#include "core/model.h"
#include "generation/calls.h"

template <typename T>
struct nlohmann::adl_serializer<std::optional<T>> {
  static void from_json(const json& data, std::optional<T>& value) {
    value = data.is_null() ? std::nullopt : std::optional(data.get<T>());
  }
};

namespace pomona::generation {

using Json = nlohmann::json;

// A field that the descriptor lacks keeps its default.
#define POMONA_READ_FIELD(name) \
  if (data.contains(#name)) data[#name].get_to(value.name);
#define POMONA_READ(Type, ...)                                                 \
  static void from_json(const Json& data, Type& value) {                       \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(POMONA_READ_FIELD, __VA_ARGS__)); \
  }

POMONA_READ(Rules, forced_first, forced_last, suppressed, suppressed_first, min_length, min_new_tokens, no_repeat_ngram,
            source_no_repeat_ngram, source_repetition_penalty, bad_words, sequence_bias, length_decay)
POMONA_READ(Beams, count, length_penalty, early_stopping)
POMONA_READ(Decoding, context, chunk, method, ring, rollback, is_recurrent, stop_ids, stop_strings, max_new_tokens,
            max_length, sampling, rules, beams)
POMONA_READ(Speech, sampling_rate, window, hop, reach, tick, no_timestamps_id, max_first_timestamp, task_id,
            language_id, languages, has_timestamps, no_speech_threshold, logprob_threshold)
POMONA_READ(Encoding, length, start_id, speech)
POMONA_READ(Preprocessing, max_tokens, max_seq_length, pad_token_id, padding_side, truncation_side, prompts,
            default_prompt_name)
POMONA_READ(Resizing, height, width, filter, shortest_edge)
POMONA_READ(Vision, token_id, marker, dtype, width, window, axes, has_tiles, bidirectional, resizing, text, offsets,
            chat_prefix)
POMONA_READ(Task, name, decoding, encoding, vision)

namespace {

constexpr uint32_t kNewestVersion = 2;
constexpr size_t kEnvelopeHeader = 16;

// Version 1 had logit rules only for an encoder-decoder, and Whisper only transcribed.
void upgrade(Json& body) {
  Json& encoding = body["encoding"];
  if (encoding.contains("rules")) body["decoding"]["rules"] = encoding["rules"];
  if (encoding.contains("speech") && encoding["speech"].contains("transcribe_id")) {
    encoding["speech"]["task_id"] = encoding["speech"]["transcribe_id"];
  }
}

void validate(const Task& task) {
  if (task.decoding && (!task.decoding->context || !task.decoding->chunk)) fail("it has no context");
  if (task.encoding && (!task.decoding || !task.encoding->length)) fail("it has an encoder with no decoder");
  if (const auto& vision = task.vision) {
    const bool has_sizes = vision->window && vision->width && vision->resizing.height && vision->resizing.width;
    if (!task.decoding || !has_sizes || vision->marker.empty()) fail("its images have no size, marker or decoder");
  }
  if (!task.encoding || !task.encoding->speech) return;
  const Speech& speech = *task.encoding->speech;
  if (!speech.sampling_rate || !speech.hop || !speech.tick || speech.no_timestamps_id < 0 ||
      speech.window != task.encoding->length * speech.hop || speech.window <= 2 * (speech.reach + speech.hop)) {
    fail("its audio window does not fit its frames");
  }
}

Task read(const std::vector<uint8_t>& sealed) {
  Bytes packed = open_envelope(sealed, "task descriptor", "PTSK", kNewestVersion);
  try {
    Json body = unpack(packed);
    upgrade(body);
    auto task = body.get<Task>();
    if (task.name == kEmbeddingTask) body.at("preprocessing").get_to(task.preprocessing);
    validate(task);
    return task;
  } catch (const std::exception& error) {
    fail("The task descriptor is damaged: ", error.what(), ".");
  }
}

// With the parts that the check of a call does not need. The load has checked its frame.
Json stored_signature(const Model& model, const std::string& method) {
  const std::string& sealed = model.session().signatures.at(method);
  return unpack(Bytes(reinterpret_cast<const uint8_t*>(sealed.data()), sealed.size()).subspan(kEnvelopeHeader));
}

// What is safe to assume of a program that was lowered without a descriptor.
std::optional<Decoding> implied_decoding(const Model& model) {
  const Signature* signature = has_method(model, "forward") ? model.signature("forward") : nullptr;
  if (!signature || signature->symbols.empty() || signature->inputs.size() != 2) return std::nullopt;
  if (signature->inputs[0].name != "input_ids" || signature->inputs[1].name != "cache_position") return std::nullopt;
  Decoding decoding;
  decoding.context = decoding.chunk = signature->symbols[0].max;
  const Json body = stored_signature(model, "forward");
  for (const Json& slot : body.at("state")) {
    const std::string name = slot.at("name");
    bool is_kv_cache = name.ends_with("key_cache") || name.ends_with("value_cache") || name.ends_with("cursor.length");
    if (!is_kv_cache) decoding.ring = 0;  // Any other state can only carry on.
  }
  return decoding;
}

}  // namespace

Task Task::of(Model& model) {
  if (has_method(model, "task")) return read(constant_bytes(model, "task"));
  Task task;
  task.decoding = implied_decoding(model);
  return task;
}

size_t output_size(const Model& model, const std::string& method, size_t output, size_t axis) try {
  return stored_signature(model, method).at("outputs").at(output).at("shape").at(axis).get<size_t>();
} catch (const Json::exception&) {
  fail("Output ", output, " of the method ", method, " has no fixed size on axis ", axis, ".");
}

}  // namespace pomona::generation
