// An image as a model's encoder takes it, and the prompt that has a place for each of its tokens.
#pragma once

#include <mutex>

#include "core/envelope.h"
#include "generation/engine.h"
#include "generation/images/resize.h"

namespace pomona::generation {

// Fails, and says so, if the model takes no images.
const Vision& require_vision(const Engine& engine);

// Any thread may use it, with the model that it was made for.
class Image {
 public:
  // From a host that ran the model's own processor. `Vision` explains the text and the offsets. The inputs are copied.
  Image(const Engine& engine, std::string text, const std::vector<Value>& inputs, std::vector<int64_t> offsets);
  // At the one size that the file prepares by itself.
  static std::shared_ptr<const Image> of(const Engine& engine, const Pixels& pixels);

  bool is_for(const Engine& engine) const { return vision_ == &require_vision(engine); }
  const std::string& text() const { return text_; }
  size_t tokens() const { return tokens_; }
  // Of a token, on each axis of multimodal RoPE. Those of `tokens()` are for all that follows the image.
  std::span<const int64_t> offsets(size_t token) const;
  // Runs the encoder on the token's tile, unless that has been done.
  Bytes embedding(Model& model, size_t token) const;

  // Whether the model sees the same in both.
  bool operator==(const Image& other) const;

 private:
  const Vision* vision_;
  std::string text_;
  std::vector<Array> inputs_;
  std::vector<int64_t> offsets_;
  size_t tokens_;
  mutable std::mutex mutex_;
  mutable std::vector<std::optional<Array>> embeddings_;  // For each tile.
};

using Images = std::vector<std::shared_ptr<const Image>>;

// The engine's tokenizer, whose chat template gives each image's text in place of its marker.
class TokenizerWithImages final : public Tokenizer {
 public:
  TokenizerWithImages(const Engine& engine, const Images& images) : engine_(engine), images_(images) {}

  Tokens encode(const std::string& text, bool adds_special_tokens) const override {
    return engine_.tokenizer().encode(text, adds_special_tokens);
  }
  std::string decode(TokenSpan tokens) const override { return engine_.tokenizer().decode(tokens); }
  std::string render(const std::string& variables) const override;
  std::unique_ptr<GrammarCompiler> grammar_compiler(const std::vector<std::string>& vocabulary,
                                                    TokenSpan stop_ids) const override {
    return engine_.tokenizer().grammar_compiler(vocabulary, stop_ids);
  }

 private:
  const Engine& engine_;
  const Images& images_;
};

// An answer for a conversation's history, where a marker or a placeholder would ask for an image that is not there.
std::string without_image_tokens(const Engine& engine, std::string answer);

// A rendered prompt, with each image's text in place of its marker.
std::string with_image_texts(const Engine& engine, const std::string& prompt, const Images& images);

}  // namespace pomona::generation
