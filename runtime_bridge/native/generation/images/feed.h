// Hands a prompt's images to the decoder: before a forward pass, their embeddings go into a window in its state.
#pragma once

#include "generation/images/image.h"

namespace pomona::generation {

// Where a prompt's images are.
class ImageLayout {
 public:
  struct Slot {
    size_t image, token;
    size_t ahead = 0;  // How many later tokens it attends to.
  };

  // Fails unless the prompt has a placeholder for each token of the images. With no images, placeholders are text.
  ImageLayout(const Engine& engine, TokenSpan prompt, Images images);

  // Takes over the images that `earlier` has too, with their embeddings. Returns the first position that differs.
  size_t follow(const ImageLayout& earlier);

 private:
  friend class ImageFeed;

  const Vision& vision_;
  Images images_;
  std::map<size_t, Slot> slots_;  // By position.
};

// It goes with one state of the model, and knows what that state's window holds.
class ImageFeed {
 public:
  // For the passes from now on. Returns the position from which the KV cache was filled with other images.
  size_t show(ImageLayout& layout);

  // Readies the model for a pass over `ids` at `start`, and marks those of them that stand for an embedding.
  void stage(Model& model, std::span<Token> ids, size_t start);

  // Tokens that attend to each other in both directions have to share a pass. These give how many are left of such a
  // block at `start`, and where the next one after it begins.
  size_t rest_of_block(size_t start) const;
  size_t next_block(size_t start) const;

 private:
  bool serves(size_t start, size_t stop) const;
  void fill_window(Model& model, size_t start);

  std::shared_ptr<const ImageLayout> layout_;
  std::optional<size_t> window_;  // Its first position.
};

}  // namespace pomona::generation
