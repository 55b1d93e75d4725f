// A language model's KV cache, with the tokens that it holds: prefix reuse, chunked prefill, rollback and pipelining.
#pragma once

#include <atomic>
#include <mutex>

#include "generation/decoding/ranks.h"
#include "generation/images/feed.h"
#include "generation/task.h"

namespace pomona::generation {

// Thrown between two forward passes, so the state stays valid.
struct Cancelled {};

// It works on a fork of the model, so nothing else can change its state. One thread uses it at a time. Each function
// takes a whole text, and rolls back whatever else the state holds. After a failure the state is empty.
class Decoder {
 public:
  Decoder(const Model& model, const Decoding& decoding);
  Decoder(const Decoder& other);
  ~Decoder();

  const Decoding& decoding() const { return decoding_; }
  const Ranks& ranks() const { return ranks_; }
  Model& model() { return *state_.model; }  // For the methods that use no state.

  size_t passes = 0;
  const std::atomic<bool>* is_cancelled = nullptr;  // Read before each forward pass.

  // Runs an encoder-decoder's encoder. No text that the decoder has read before still holds.
  void encode(std::vector<Value> source);

  // The images of the texts from now on. What was read with other images in their places no longer holds.
  void show(ImageLayout& images);

  // How many tokens of `text` need not be read again.
  size_t reusable(TokenSpan text) const;

  // The logits that follow `text`. With `keep`, a later text can start from that many tokens, however far this one goes
  // on. That takes a copy of the state, which only sliding and recurrent layers need.
  Logits read(TokenSpan text, size_t keep = 0);

  // The draft lengths that suit the device, in rising order. They are few, so that the cost of each is soon known.
  const std::vector<size_t>& draft_lengths() const { return draft_lengths_; }
  // The longest that `verify` takes after a text of that length. It is 0 for a file that has no method for it.
  size_t longest_draft(size_t length) const;
  // The logits that follow `text`, and then those that follow each token of the draft, from one forward pass.
  Logits verify(TokenSpan text, TokenSpan draft);

  // The length of the draft that `unroll` makes, or 0 if the file has no such method.
  size_t unrolled_length() const { return unrolled_length_; }
  // As `verify`, for a draft that the model makes on the way, of its own likeliest tokens.
  std::pair<Logits, Tokens> unroll(TokenSpan text);

  // The length of the drafts of the file's draft head, or 0 if it has none.
  size_t head_length() const { return head_length_; }
  // The head needs the hidden state of the last token but one, so the model must have just read that token.
  bool can_run_head(TokenSpan text) const;
  // The head's draft, and its own probability for each token.
  std::pair<Tokens, std::vector<float>> run_head(TokenSpan text);

  bool can_queue() const { return can_queue_; }
  bool has_queued() const { return queued_ != nullptr; }
  // Starts the pass that samples the token after `text` on the device.
  void queue(TokenSpan text, const Draw& draw);
  // That token. With a `next` draw, the pass that reads it is queued before the host waits for it.
  Token take_queued(const std::optional<Draw>& next);
  // Waits for a queued pass whose token nobody wants.
  void drain() noexcept;

 private:
  struct State {
    std::unique_ptr<Model> model;
    Tokens tokens = {};
    size_t last_start = 0, last_stop = 0, furthest = 0;
    ImageFeed images = {};
    bool can_rewind = false;  // A recurrent model's, to any token of its last call.

    State copy() const;
    // For a call that reads `ids` at `start`, which count as held from now on. Padding up to a length of `padded` does
    // not. It may run the image encoder, so the model must not be locked.
    std::vector<Value> inputs(TokenSpan ids, size_t start, size_t padded = 0);
  };

  size_t start_for(const State& state, TokenSpan text) const;
  size_t padded_length(size_t start, size_t remaining) const;
  size_t read_all_but_last(TokenSpan text);
  std::unique_ptr<QueuedPass> enqueue(Token token, size_t position, const Draw& draw);
  void forget();
  template <typename Work>
  auto forward_pass(Work work);

  Decoding decoding_;
  Ranks ranks_;
  State state_;
  std::optional<State> kept_;
  std::vector<size_t> call_lengths_, score_lengths_, draft_lengths_;
  size_t unrolled_length_ = 0, head_length_ = 0;
  bool can_queue_;
  std::unique_ptr<QueuedPass> queued_;
};

// Keeps a decoder from one answer to the next. An answer that overlaps another gets a new one.
class DecoderPool : public std::enable_shared_from_this<DecoderPool> {
 public:
  // It goes back to the pool when it is dropped.
  std::shared_ptr<Decoder> borrow(const Model& model, const Decoding& decoding);

 private:
  ForkGuard fork_guard_;
  std::mutex mutex_;
  std::unique_ptr<Decoder> idle_;
};

}  // namespace pomona::generation
