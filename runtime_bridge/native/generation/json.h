// Requests and results as JSON, which is how Python and Swift talk to the engine. Both get the same checks and
// messages.
#pragma once

#include "generation/embeddings.h"
#include "generation/speech/transcriber.h"
#include "generation/stream.h"

namespace pomona::generation::json {

// A text, a list of token ids or a list of messages.
Prompt read_prompt(std::string_view json);
// A list of texts.
std::vector<std::string> read_texts(std::string_view json);

// Each is an object, in which null leaves an option at its default. JSON has no infinity, so a number may be the text
// "inf", "-inf" or "nan". An option that does not exist is an error.
Options read_options(std::string_view json);
std::optional<std::string> read_language(std::string_view json);
EmbeddingOptions read_embedding_options(std::string_view json);

// The keys are the names of Python's fields.
std::string write(const Step& step);
std::string write(const Generation& generation);
std::string write(const Segment& segment);
std::string write(const Transcription& transcription);
// {"has_chat_template": bool, "takes_images": bool, "sampling_rate": that of a speech model, or null}
std::string write(const Engine& engine);

}  // namespace pomona::generation::json
