// Texts to embeddings with a sentence-transformers model: its prompts, truncation, padding and batches.
#pragma once

#include "generation/engine.h"

namespace pomona::generation {

// With neither, the model's default prompt comes before each text, if it has one.
struct EmbeddingOptions {
  std::optional<std::string> prompt_name, prompt;
};

struct Embeddings {
  size_t width;
  std::vector<float> values;  // A row for each text, in their order.
};

Embeddings embed(const Engine& engine, const std::vector<std::string>& texts, const EmbeddingOptions& options = {});

}  // namespace pomona::generation
