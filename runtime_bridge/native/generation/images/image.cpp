#include "generation/images/image.h"

#include <cstring>

#include "generation/calls.h"

namespace pomona::generation {
namespace {

Array copy_of(const Value& tensor) {
  const Array* array = std::get_if<Array>(&tensor);
  if (!array) fail("An image has ", written(tensor), " where a tensor is expected.");
  return converted(*array, array->dtype);
}

Array tile_of(Array tiles, size_t index) {
  tiles.shape[0] = 1;
  tiles.data = static_cast<uint8_t*>(tiles.data) + index * tiles.nbytes();
  return tiles;
}

bool are_equal(const Array& first, const Array& second) {
  return first.dtype == second.dtype && first.shape == second.shape &&
         !std::memcmp(first.data, second.data, first.nbytes());
}

}  // namespace

const Vision& require_vision(const Engine& engine) {
  if (engine.task().vision) return *engine.task().vision;
  fail(engine.name(), " takes no images. That needs a model that was exported for image-text-to-text.");
}

Image::Image(const Engine& engine, std::string text, const std::vector<Value>& inputs, std::vector<int64_t> offsets)
    : vision_(&require_vision(engine)), text_(std::move(text)), offsets_(std::move(offsets)) {
  std::ranges::transform(inputs, std::back_inserter(inputs_), copy_of);
  if (inputs_.empty() || inputs_[0].shape.empty()) fail("An image has no pixels.");
  tokens_ = std::ranges::count(engine.tokenizer().encode(text_, false), vision_->token_id);
  embeddings_.resize(vision_->has_tiles ? inputs_[0].shape[0] : 1);
  if (!tokens_ || embeddings_.empty() || tokens_ % embeddings_.size() ||
      offsets_.size() != (tokens_ + 1) * vision_->axes) {
    fail("An image has ", tokens_, " tokens, which do not fit its ", embeddings_.size(), " tile(s) or its positions.");
  }
}

std::shared_ptr<const Image> Image::of(const Engine& engine, const Pixels& pixels) {
  const Vision& vision = require_vision(engine);
  auto copy = [](const auto& results) {
    std::vector<Value> inputs;
    std::ranges::transform(results, std::back_inserter(inputs), copy_of);
    return inputs;
  };
  const auto inputs = call(engine.model(), kPrepareImageMethod, {resized(pixels, vision.resizing)}, copy);
  return std::make_shared<Image>(engine, vision.text, inputs, vision.offsets);
}

std::span<const int64_t> Image::offsets(size_t token) const {
  return std::span(offsets_).subspan(token * vision_->axes, vision_->axes);
}

Bytes Image::embedding(Model& model, size_t token) const {
  const size_t rows = tokens_ / embeddings_.size(), tile = token / rows;
  std::lock_guard lock(mutex_);
  if (!embeddings_[tile]) {
    check_interruption();
    std::vector<Value> inputs(inputs_.begin(), inputs_.end());
    if (vision_->has_tiles) inputs[0] = tile_of(inputs_[0], tile);
    Array found = call(model, kEncodeImageMethod, inputs, [](const auto& results) { return copy_of(results.at(0)); });
    if (found.dtype != vision_->dtype || found.shape != Shape{int64_t(rows), int64_t(vision_->width)}) {
      fail("The image encoder gives ", written(found), " for ", rows, " tokens.");
    }
    embeddings_[tile] = std::move(found);
  }
  const size_t size = embeddings_[tile]->nbytes() / rows;
  return {static_cast<const uint8_t*>(embeddings_[tile]->data) + token % rows * size, size};
}

bool Image::operator==(const Image& other) const {
  return this == &other ||
         (text_ == other.text_ && offsets_ == other.offsets_ && std::ranges::equal(inputs_, other.inputs_, are_equal));
}

std::string TokenizerWithImages::render(const std::string& variables) const {
  const std::string text = engine_.tokenizer().render(variables);
  // The template is also tried out on other messages than the conversation's.
  const bool has_marker = text.find(require_vision(engine_).marker) != std::string::npos;
  return has_marker ? with_image_texts(engine_, text, images_) : text;
}

std::string without_image_tokens(const Engine& engine, std::string answer) {
  const Vision& vision = require_vision(engine);
  for (const std::string& token : {vision.marker, engine.tokenizer().decode({&vision.token_id, 1})}) {
    for (size_t at; !token.empty() && (at = answer.find(token)) != std::string::npos;) answer.erase(at, token.size());
  }
  return answer;
}

std::string with_image_texts(const Engine& engine, const std::string& prompt, const Images& images) {
  const std::string& marker = require_vision(engine).marker;
  std::string expanded;
  size_t done = 0, count = 0;
  for (size_t at; (at = prompt.find(marker, done)) != std::string::npos; done = at + marker.size(), ++count) {
    expanded.append(prompt, done, at - done).append(count < images.size() ? images[count]->text() : "");
  }
  if (count != images.size()) {
    fail("The prompt marks ", count, " place(s) for an image with ", marker, ", and there are ", images.size(),
         " image(s).");
  }
  return expanded.append(prompt, done);
}

}  // namespace pomona::generation
