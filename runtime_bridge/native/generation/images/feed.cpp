#include "generation/images/feed.h"

#include <cstring>

#include "generation/calls.h"

namespace pomona::generation {
namespace {

Array zeros(const std::string& dtype, Shape shape) {
  Array array = Array::allocate(dtype, std::move(shape));
  std::memset(array.data, 0, array.nbytes());
  return array;
}

}  // namespace

ImageLayout::ImageLayout(const Engine& engine, TokenSpan prompt, Images images)
    : vision_(require_vision(engine)), images_(std::move(images)) {
  size_t wanted = 0;
  for (const auto& image : images_) {
    if (!image->is_for(engine)) fail("An image was prepared for another model than ", engine.name(), ".");
    wanted += image->tokens();
  }
  if (const size_t found = std::ranges::count(prompt, vision_.token_id); wanted && found != wanted) {
    fail("The prompt has ", found, " image tokens, and its images have ", wanted, ".");
  }
  size_t position = 0;
  for (size_t image = 0; image < images_.size(); ++image) {
    for (size_t token = 0; token < images_[image]->tokens(); ++token) {
      while (prompt[position] != vision_.token_id) ++position;
      slots_[position++] = {image, token};
    }
  }
  if (vision_.bidirectional.empty()) return;
  for (auto slot = slots_.rbegin(); slot != slots_.rend(); ++slot) {
    if (auto next = slots_.find(slot->first + 1); next != slots_.end()) slot->second.ahead = next->second.ahead + 1;
    if (slot->second.ahead >= vision_.window) {
      fail("An image has more than the ", vision_.window, " tokens that ", engine.name(), " can read in one pass.");
    }
  }
}

size_t ImageLayout::follow(const ImageLayout& earlier) {
  for (auto& image : images_) {
    auto same = std::ranges::find_if(earlier.images_, [&](const auto& each) { return *each == *image; });
    if (same != earlier.images_.end()) image = *same;
  }
  auto is_same = [&](const auto& ours, const auto& theirs) {
    const Slot &slot = ours.second, &other = theirs.second;
    if (ours.first != theirs.first || slot.ahead != other.ahead) return false;
    return slot.token || *images_[slot.image] == *earlier.images_[other.image];
  };
  auto [ours, theirs] = std::ranges::mismatch(slots_, earlier.slots_, is_same);
  return std::min(ours == slots_.end() ? SIZE_MAX : ours->first,
                  theirs == earlier.slots_.end() ? SIZE_MAX : theirs->first);
}

size_t ImageFeed::show(ImageLayout& layout) {
  const size_t first_image = layout.slots_.empty() ? SIZE_MAX : layout.slots_.begin()->first;
  const size_t differs_at = layout_ ? layout.follow(*layout_) : first_image;
  layout_ = std::make_shared<ImageLayout>(layout);
  window_.reset();
  return differs_at;
}

// Positions beyond the window get its last offsets, which is right for all text after the last image.
bool ImageFeed::serves(size_t start, size_t stop) const {
  const auto& slots = layout_->slots_;
  if (!layout_->vision_.axes && slots.lower_bound(start) == slots.lower_bound(stop)) return true;
  if (!window_ || start < *window_) return false;
  const size_t end = *window_ + layout_->vision_.window;
  return stop <= end || slots.lower_bound(end - 1) == slots.end();
}

void ImageFeed::fill_window(Model& model, size_t start) {
  const auto& [vision, images, slots] = *layout_;
  const int64_t rows = vision.window, columns = 1 + vision.axes;
  const Array embeddings = zeros(vision.dtype, {rows, int64_t(vision.width)}), first = zeros("int32", {1});
  const Array offsets = zeros("int32", {rows, columns});
  *static_cast<int32_t*>(first.data) = start;
  std::vector<int64_t> shift(vision.axes);  // From the images that have ended.
  auto pass = [&](const ImageLayout::Slot& slot) {
    const Image& image = *layout_->images_[slot.image];
    if (slot.token + 1 < image.tokens()) return;
    std::ranges::transform(shift, image.offsets(image.tokens()), shift.begin(), std::plus());
  };
  auto slot = slots.begin();
  for (; slot != slots.end() && slot->first < start; ++slot) pass(slot->second);
  for (int64_t row = 0; row < rows; ++row) {
    int32_t* own = static_cast<int32_t*>(offsets.data) + row * columns;
    std::ranges::copy(shift, own + 1);
    if (slot == slots.end() || slot->first != start + row) continue;
    const auto [image, token, ahead] = slot->second;
    const Bytes embedding = images[image]->embedding(model, token);
    std::ranges::copy(embedding, static_cast<uint8_t*>(embeddings.data) + row * embedding.size());
    own[0] = ahead;
    std::ranges::transform(shift, images[image]->offsets(token), own + 1, std::plus());
    pass(slot++->second);
  }
  call(model, kStageImagesMethod, {embeddings, offsets, first}, [](const auto&) {});
  window_ = start;
}

void ImageFeed::stage(Model& model, std::span<Token> ids, size_t start) {
  if (!layout_) return;
  if (!serves(start, start + ids.size())) fill_window(model, start);
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] == layout_->vision_.token_id && layout_->slots_.contains(start + i)) ids[i] = kStagedToken;
  }
}

size_t ImageFeed::rest_of_block(size_t start) const {
  if (!layout_ || layout_->vision_.bidirectional.empty()) return 0;
  const auto slot = layout_->slots_.find(start);
  return slot == layout_->slots_.end() ? 0 : slot->second.ahead + 1;
}

size_t ImageFeed::next_block(size_t start) const {
  if (!layout_ || layout_->vision_.bidirectional.empty()) return SIZE_MAX;
  const auto slot = layout_->slots_.upper_bound(start);
  return slot == layout_->slots_.end() ? SIZE_MAX : slot->first;
}

}  // namespace pomona::generation
