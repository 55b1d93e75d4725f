#include "generation/decoding/decoder.h"

#include <numeric>
#include <set>
#include <utility>

#include "generation/calls.h"

namespace pomona::generation {
namespace {

constexpr size_t kLongestCall = 512;  // It bounds a call's activations, and is enough to keep a GPU busy.
// Core AI specializes for each new shape, and devices are reported to leak memory once four or more alternate. So it
// gets one length for the prefill, one for a draft, and single tokens.
constexpr size_t kCoreAIPrefill = 64, kCoreAIScore = 8;
constexpr size_t kFewTokens = 4;  // Up to so many are quicker one by one than in a padded call.
// The rows of a pass that verifies a draft. Metal's matrix-vector kernels take up to 15, in tiles of 5.
constexpr size_t kMetalRows[] = {2, 3, 5, 10, 15}, kCoreAIRows[] = {2, 4, kCoreAIScore};

bool is_on_core_ai(const Model& model) { return !model.session().coreai.placements.empty(); }

std::unique_ptr<Model> fork_of(const Model& model) {
  auto lock = model.lock();
  return model.fork();
}

Array positions(size_t start, size_t stop) {
  Tokens all(stop - start);
  std::iota(all.begin(), all.end(), start);
  return tensor_of(all, {int64_t(all.size())});
}

// The longest call that fits `remaining` tokens. If none does, the model's own check names the lengths that it takes.
size_t longest_call(const std::vector<size_t>& lengths, size_t remaining) {
  auto beyond = std::ranges::upper_bound(lengths, remaining);
  return beyond == lengths.begin() ? remaining : beyond[-1];
}

// How many tokens a call of the method should have, in rising order.
std::vector<size_t> call_lengths(const Model& model, const std::string& method, size_t longest) {
  const Signature* signature = model.signature(method);
  const Symbol* length = signature && !signature->symbols.empty() ? &signature->symbols[0] : nullptr;
  longest = std::min({longest, kLongestCall, length ? size_t(length->max) : longest});
  std::vector<size_t> lengths;
  if (!length || !is_on_core_ai(model)) {
    lengths.resize(longest);
    std::iota(lengths.begin(), lengths.end(), 1);
  } else if (const auto& listed = model.session().coreai.listed_sizes; listed.contains(length->name)) {
    lengths.assign(listed.at(length->name).begin(), listed.at(length->name).end());
    std::ranges::sort(lengths);
  } else if (method == kScoreMethod) {
    lengths = {std::min(kCoreAIScore, longest)};
  } else {
    lengths = {1, std::min(kCoreAIPrefill, longest)};
  }
  return lengths;
}

}  // namespace

Decoder::State Decoder::State::copy() const {
  return {fork_of(*model), tokens, last_start, last_stop, furthest, images, can_rewind};
}

std::vector<Value> Decoder::State::inputs(TokenSpan ids, size_t start, size_t padded) {
  if (std::exchange(can_rewind, false) && last_start < start && start < last_stop) {
    call(*model, kRewindMethod, {positions(last_start, start)}, [](const auto&) {});
  }
  tokens.resize(start);
  tokens.insert(tokens.end(), ids.begin(), ids.end());
  Tokens given(ids.begin(), ids.end());
  given.resize(std::max(padded, ids.size()), ids.back());
  images.stage(*model, std::span(given).first(ids.size()), start);
  last_start = start;
  last_stop = start + given.size();
  furthest = std::max(start ? furthest : 0, last_stop);
  return {tensor_of(given, {1, int64_t(given.size())}), positions(start, last_stop)};
}

Decoder::Decoder(const Model& model, const Decoding& decoding)
    : decoding_(decoding),
      ranks_(model),
      state_{fork_of(model)},
      call_lengths_(call_lengths(model, decoding.method, decoding.chunk)),
      can_queue_(device && device->can_queue(model, decoding.method)) {
  if (has_method(model, kScoreMethod)) score_lengths_ = call_lengths(model, kScoreMethod, decoding.chunk);
  for (size_t rows :
       is_on_core_ai(model) ? std::span<const size_t>(kCoreAIRows) : std::span<const size_t>(kMetalRows)) {
    draft_lengths_.push_back(rows - 1);
  }
  if (has_method(model, kUnrolledMethod)) unrolled_length_ = output_size(model, kUnrolledMethod, 1, 1);
  if (has_method(model, kDraftMethod)) head_length_ = output_size(model, kDraftMethod, 0, 1);
}

Decoder::Decoder(const Decoder& other) : Decoder(*other.state_.model, other.decoding_) {
  const State& same = other.state_;
  state_ = {std::move(state_.model), same.tokens, same.last_start, same.last_stop,
            same.furthest,           same.images, same.can_rewind};
  is_cancelled = other.is_cancelled;
}

Decoder::~Decoder() { drain(); }

void Decoder::forget() {
  state_ = {std::move(state_.model)};
  kept_.reset();
  queued_.reset();
}

template <typename Work>
auto Decoder::forward_pass(Work work) {
  try {
    return work();
  } catch (...) {  // The state may be half written.
    forget();
    auto lock = state_.model->lock();
    state_.model->reset();
    throw;
  }
}

void Decoder::encode(std::vector<Value> source) {
  forget();
  forward_pass([&] { call(*state_.model, kEncodeMethod, std::move(source), [](const auto&) {}); });
  ++passes;
}

void Decoder::show(ImageLayout& images) {
  for (State* state : {&state_, kept_ ? &*kept_ : nullptr}) {
    if (state) state->tokens.resize(std::min(state->tokens.size(), state->images.show(images)));
  }
}

// The latest position from which `state` can read `text`. The last token is always read, for its logits.
size_t Decoder::start_for(const State& state, TokenSpan text) const {
  const size_t shared = std::min(common_prefix_length(state.tokens, text), text.size() - 1);
  size_t start = shared;
  if (decoding_.is_recurrent && shared < state.last_stop) {
    start = shared < state.last_start ? 0 : state.can_rewind ? shared : state.last_start;
  }
  bool has_wrapped = decoding_.ring && state.furthest > *decoding_.ring;
  return has_wrapped && start + decoding_.rollback < state.furthest ? 0 : start;
}

size_t Decoder::reusable(TokenSpan text) const {
  return std::max(start_for(state_, text), kept_ ? start_for(*kept_, text) : 0);
}

// The length of one call for all the `remaining` tokens, if none fits them and padding can be rolled back. Otherwise 0.
size_t Decoder::padded_length(size_t start, size_t remaining) const {
  const auto longer = std::ranges::lower_bound(call_lengths_, remaining);
  if (longer == call_lengths_.end() || *longer == remaining || remaining <= kFewTokens || call_lengths_[0] != 1)
    return 0;
  const size_t room = decoding_.is_recurrent ? 0 : std::min(decoding_.context, decoding_.ring.value_or(SIZE_MAX));
  return start + *longer <= room ? *longer : 0;
}

Logits Decoder::read(TokenSpan text, size_t keep) {
  if (kept_ && start_for(*kept_, text) > start_for(state_, text)) state_ = kept_->copy();
  size_t start = start_for(state_, text);
  Logits logits;
  // With the last kept token as a call of its own, the copy also serves a text that differs in that token.
  for (size_t stop : std::set{keep - (keep && decoding_.is_recurrent), keep, text.size()}) {
    if (stop <= start) continue;
    while (start < stop) {
      if (is_cancelled && *is_cancelled) throw Cancelled();
      if (logits.rows()) check_interruption();
      // A padded call gives the logits of its padding, so the text's last token stays out of it.
      const size_t block = std::min(state_.images.rest_of_block(start), text.size() - start);
      const size_t end = std::min(stop, state_.images.next_block(start));
      const size_t padded = block ? 0 : padded_length(start, end - start);
      const size_t count = block    ? block
                           : padded ? std::min(end, text.size() - 1) - start
                                    : longest_call(call_lengths_, end - start);
      TokenSpan chunk = text.subspan(start, count);
      logits =
          forward_pass([&] { return call_for_rows(model(), decoding_.method, state_.inputs(chunk, start, padded)); });
      ++passes;
      start += chunk.size();
    }
    if (stop == keep) kept_ = state_.copy();
  }
  logits.values.erase(logits.values.begin(), logits.values.end() - logits.columns);
  return logits;
}

size_t Decoder::read_all_but_last(TokenSpan text) {
  const size_t last = text.size() - 1;
  if (start_for(state_, text) < last) read(text.first(last));
  return last;
}

size_t Decoder::longest_draft(size_t length) const {
  auto beyond = std::ranges::upper_bound(score_lengths_, decoding_.context - length + 1);
  return beyond == score_lengths_.begin() ? 0 : beyond[-1] - 1;
}

Logits Decoder::verify(TokenSpan text, TokenSpan draft) {
  // Tokens that the state does not hold yet are read in the same call, if they fit.
  size_t start = start_for(state_, text);
  if (text.size() - start + draft.size() > longest_draft(start + 1) + 1) start = read_all_but_last(text);
  Tokens ids(text.begin() + start, text.end());
  ids.insert(ids.end(), draft.begin(), draft.end());
  const size_t padded = *std::ranges::lower_bound(score_lengths_, ids.size());
  Logits logits = forward_pass([&] { return call_for_rows(model(), kScoreMethod, state_.inputs(ids, start, padded)); });
  ++passes;
  state_.can_rewind = has_method(model(), kRewindMethod);
  if (logits.rows() != padded) fail("The method ", kScoreMethod, " does not give the logits of each token.");
  logits.values.resize(ids.size() * logits.columns);
  logits.values.erase(logits.values.begin(), logits.values.end() - (draft.size() + 1) * logits.columns);
  return logits;
}

std::pair<Logits, Tokens> Decoder::unroll(TokenSpan text) {
  const size_t start = read_all_but_last(text);
  auto copy = [](const auto& results) { return std::pair(rows_of(results.at(0)), tokens_of(results.at(1))); };
  auto made = forward_pass([&] { return call(model(), kUnrolledMethod, state_.inputs(text.last(1), start), copy); });
  state_.inputs(made.second, start + 1);
  passes += unrolled_length_ + 1;
  return made;
}

bool Decoder::can_run_head(TokenSpan text) const {
  const size_t last = text.size() - 1;
  const bool has_read = (queued_ || state_.last_start < last) && common_prefix_length(state_.tokens, text) >= last;
  return has_read && last + head_length_ <= decoding_.context;
}

std::pair<Tokens, std::vector<float>> Decoder::run_head(TokenSpan text) {
  std::vector<Value> inputs{tensor_of(text.last(1), {1, 1}), positions(text.size() - 1, text.size())};
  auto copy = [](const auto& results) { return std::pair(tokens_of(results.at(0)), floats_of(results.at(1))); };
  auto made = forward_pass([&] { return call(model(), kDraftMethod, std::move(inputs), copy); });
  if (made.first.size() != head_length_ || made.second.size() != head_length_) {
    fail("The method ", kDraftMethod, " does not give ", head_length_, " tokens and their probabilities.");
  }
  return made;
}

std::unique_ptr<QueuedPass> Decoder::enqueue(Token token, size_t position, const Draw& draw) {
  ++passes;
  std::vector<Value> inputs = state_.inputs({&token, 1}, position);
  auto lock = model().lock();
  return device->queue(model(), decoding_.method, std::move(inputs), queued_.get(), draw);
}

void Decoder::queue(TokenSpan text, const Draw& draw) {
  const size_t position = read_all_but_last(text);
  queued_ = forward_pass([&] { return enqueue(text.back(), position, draw); });
}

Token Decoder::take_queued(const std::optional<Draw>& next) {
  return forward_pass([&] {
    auto due = std::exchange(queued_, next ? enqueue(0, state_.tokens.size(), *next) : nullptr);
    const Token token = due->token();
    if (token < 0) fail_not_finite();
    if (queued_) state_.tokens.back() = token;
    return token;
  });
}

void Decoder::drain() noexcept try {
  if (queued_) take_queued(std::nullopt);
} catch (...) {  // The answer has ended, so a failure of this pass concerns only the state, which has been emptied.
}

std::shared_ptr<Decoder> DecoderPool::borrow(const Model& model, const Decoding& decoding) {
  std::unique_ptr<Decoder> decoder;
  {
    fork_guard_.require("this model");  // A forked process may have inherited the mutex held.
    std::lock_guard lock(mutex_);
    decoder = std::move(idle_);
  }
  if (!decoder) decoder = std::make_unique<Decoder>(model, decoding);
  auto give_back = [pool = shared_from_this()](Decoder* used) {
    std::unique_ptr<Decoder> spare(used);
    spare->drain();
    spare->is_cancelled = nullptr;
    std::lock_guard lock(pool->mutex_);
    std::swap(pool->idle_, spare);
  };
  return {decoder.release(), give_back};
}

}  // namespace pomona::generation
