// The task descriptor: what a file is for, and how to decode with it. compile_specs/task.py writes and explains it.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "generation/tokens.h"

namespace pomona {
class Model;
}

namespace pomona::generation {

inline const std::string kScoreMethod = "score", kUnrolledMethod = "unrolled", kDraftMethod = "draft";
inline const std::string kRewindMethod = "rewind";
inline const std::string kEncodeMethod = "encode", kLogMelMethod = "log_mel";
inline const std::string kPrepareImageMethod = "prepare_image", kEncodeImageMethod = "encode_image";
inline const std::string kStageImagesMethod = "stage_images";
constexpr Token kStagedToken = Token(1) << 30;
inline const std::string kEmbeddingTask = "sentence-similarity";

struct Rules {
  std::optional<Token> forced_first, forced_last;
  Tokens suppressed, suppressed_first;
  size_t min_length = 0, min_new_tokens = 0, no_repeat_ngram = 0, source_no_repeat_ngram = 0;
  float source_repetition_penalty = 1;
  std::vector<Tokens> bad_words;
  std::vector<std::pair<Tokens, float>> sequence_bias;
  std::optional<std::pair<size_t, float>> length_decay;
};

struct Beams {
  size_t count = 1;
  float length_penalty = 1;
  std::string early_stopping = "heuristic";
};

struct Decoding {
  size_t context = 0, chunk = 0;
  std::string method = "forward";
  std::optional<size_t> ring;
  size_t rollback = 0;
  bool is_recurrent = false;
  Tokens stop_ids;
  std::vector<std::string> stop_strings;
  std::optional<size_t> max_new_tokens, max_length;
  std::map<std::string, double> sampling;
  Rules rules;
  Beams beams;
};

struct Speech {
  size_t sampling_rate = 0, window = 0, hop = 0, reach = 0, tick = 0;
  Token no_timestamps_id = 0;
  std::optional<size_t> max_first_timestamp;
  std::optional<Token> task_id, language_id;
  std::map<std::string, Token> languages;
  bool has_timestamps = false;
  float no_speech_threshold = 0.6f;
  float logprob_threshold = -1;
};

struct Encoding {
  size_t length = 0;
  Token start_id = 0;
  std::optional<Speech> speech;
};

struct Resizing {
  size_t height = 0, width = 0;
  std::string filter;
  std::optional<size_t> shortest_edge;
};

struct Vision {
  Token token_id = 0;
  std::string marker, dtype;
  size_t width = 0, window = 0, axes = 0;
  bool has_tiles = false;
  std::vector<std::string> bidirectional;
  Resizing resizing;
  std::string text;
  std::vector<int64_t> offsets;
  Tokens chat_prefix;
};

// The settings of a model's processor that `embed` needs.
struct Preprocessing {
  std::optional<size_t> max_tokens, max_seq_length;
  std::optional<Token> pad_token_id;
  std::string padding_side = "right", truncation_side = "right";
  std::map<std::string, std::string> prompts;
  std::optional<std::string> default_prompt_name;
};

struct Task {
  std::string name;
  std::optional<Decoding> decoding;
  std::optional<Encoding> encoding;
  std::optional<Vision> vision;
  Preprocessing preprocessing;

  // The file's descriptor. A file without one has no name, and is a language model if its signature says so.
  static Task of(Model& model);
};

// The size of an axis of a method's output, which has to be the same in every call.
size_t output_size(const Model& model, const std::string& method, size_t output, size_t axis);

}  // namespace pomona::generation
