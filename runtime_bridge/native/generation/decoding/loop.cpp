#include "generation/decoding/loop.h"

namespace pomona::generation {
namespace {

// The tokens that a pass is expected to give, with a draft of `length` whose tokens are accepted at those rates.
double expected_tokens(const std::vector<double>& acceptance, size_t length) {
  double expected = 1, reached = 1;
  for (size_t i = 0; i < length; ++i) expected += reached *= acceptance[i];
  return expected;
}

}  // namespace

DecodeLoop::DecodeLoop(Decoder& decoder, Plan plan, Logits logits, Drafters drafters, CostModel& costs)
    : decoder_(decoder),
      plan_(std::move(plan)),
      drafters_(std::move(drafters)),
      costs_(costs),
      text_(plan_.prompt),
      logits_(std::move(logits)) {}

Sampled DecodeLoop::next() {
  if (row_) return sample_row();
  if (decoder_.has_queued()) return take_pipelined();
  for (const auto& rule : plan_.rules) {
    if (const auto token = rule->forced(text_)) return take_forced(*token);
  }
  Speculation speculation = choose_speculation();
  if (!speculation.length && !speculation.drafter && can_pipeline_after(text_.size())) return take_pipelined();
  run_pass(speculation);
  has_unread_tokens_ = false;
  return sample_row();
}

// The next pass reads it along with the token before it.
Sampled DecodeLoop::take_forced(Token token) {
  append(token, std::nullopt);
  has_unread_tokens_ = true;
  Sampled certain{token};
  if (plan_.top_logprobs > 0u) certain.top_logprobs = {{token, 0}};
  return certain;
}

// A draft head tells how sure it is of each token. So the choice is made again once it has drafted.
DecodeLoop::Speculation DecodeLoop::choose_speculation() {
  const Speculation hoped = best_speculation();
  const size_t block = hoped.drafter ? hoped.drafter->block_length() : 0;
  if (!block) return hoped;
  const auto since = Clock::now();
  hoped.drafter->draft(text_, block);
  record({hoped.drafter->name(), block}, since);
  const Speculation best = best_speculation(hoped.drafter);
  return best.length ? best : Speculation{hoped.drafter};  // Not pipelined, so that it can draft after this token.
}

// The one that is expected to give the most tokens for its time. A fixed draft length leaves the time out.
DecodeLoop::Speculation DecodeLoop::best_speculation(const Drafter* has_drafted) {
  const auto& fixed = plan_.num_draft_tokens;
  const size_t room = plan_.end - text_.size() - 1;
  Speculation best;
  if (!fixed && !costs_.knows_plain_pass() && !has_unread_tokens_) return best;  // This pass will be timed.
  double best_rate = 1;
  auto consider = [&](Speculation each, const std::vector<double>& acceptance, double cost) {
    const double rate = expected_tokens(acceptance, each.length) / (fixed ? 1 : cost);
    if (rate > best_rate) best = each, best_rate = rate;
  };
  const size_t longest = std::min({room, fixed.value_or(room), decoder_.longest_draft(text_.size())});
  for (const auto& drafter : drafters_) {
    const auto acceptance = drafter->acceptance(text_, longest);
    if (acceptance.empty()) continue;
    for (size_t length : fixed ? std::vector{acceptance.size()} : decoder_.draft_lengths()) {
      length = std::min(length, acceptance.size());
      const size_t drafted = drafter.get() == has_drafted ? 0 : std::max(length, drafter->block_length());
      consider({drafter.get(), length}, acceptance,
               costs_.verifying(length) + costs_.drafting(drafter->name(), drafted));
    }
  }
  const size_t unrolled = decoder_.unrolled_length();
  if (unrolled && !drafters_.empty() && unrolled <= room && unrolled == fixed.value_or(unrolled)) {
    consider({nullptr, unrolled}, std::vector(unrolled, likeliest_.value()), costs_.unrolling(unrolled));
  }
  return best;
}

void DecodeLoop::run_pass(Speculation speculation) {
  const auto [drafter, length] = speculation;
  drafter_ = drafter;
  draft_.clear();
  if (drafter) {
    const auto since = Clock::now();
    draft_ = decoder_.ranks().agree_on(drafter->draft(text_, length));
    if (!drafter->block_length()) record({drafter->name(), length}, since);
  }
  const auto since = Clock::now();
  if (length && !drafter) {
    std::tie(logits_, draft_) = decoder_.unroll(text_);
    record({CostModel::kUnrolled, length}, since);
  } else {
    logits_ = length ? decoder_.verify(text_, draft_) : decoder_.read(text_);
    record({CostModel::kPass, length}, since);
  }
  share_times();
  row_ = 0;
}

// Each token is sampled from the model's own logits, as it would be with no draft, and then compared with the draft's.
Sampled DecodeLoop::sample_row() {
  const size_t index = *row_;
  std::span<float> logits = logits_.row(index);
  require_finite(logits);
  const Token likeliest = decoder_.unrolled_length() ? argmax(logits) : -1;
  for (const auto& rule : plan_.rules) rule->apply(logits, text_);
  const Draw draw = draw_after(text_.size());
  const Token token = decoder_.ranks().agree_on({sample(logits, draw.sampling, draw.noise)})[0];
  const auto proposed = index < draft_.size() ? std::optional(draft_[index]) : std::nullopt;
  row_ = token == proposed ? std::optional(index + 1) : std::nullopt;
  likeliest_.observe(token == likeliest);
  append(token, proposed);
  return with_logprobs(token, logits, plan_.top_logprobs);
}

// The pass after this one is queued before the host waits for the token, unless a draft would pay there.
Sampled DecodeLoop::take_pipelined() {
  const auto since = Clock::now();
  const size_t length = text_.size();
  if (!decoder_.has_queued()) decoder_.queue(text_, draw_after(length));
  const bool goes_on = length + 1 < plan_.end && can_pipeline_after(length + 1) && !best_speculation().length;
  const Token token = decoder_.take_queued(goes_on ? std::optional(draw_after(length + 1)) : std::nullopt);
  record({CostModel::kPass, 0}, since);
  if (decoder_.ranks().is_alone()) share_times();  // To ask rank 0 now would wait for the queued pass.
  append(token, std::nullopt);
  return {token};
}

bool DecodeLoop::can_pipeline_after(size_t length) const {
  auto needs_host = [&](const auto& rule) { return rule->needs_host_after(length); };
  return decoder_.can_queue() && !plan_.top_logprobs && std::ranges::none_of(plan_.rules, needs_host);
}

Draw DecodeLoop::draw_after(size_t length) const {
  return {plan_.sampling, text_, Noise(plan_.seed, length - plan_.prompt.size())};
}

void DecodeLoop::append(Token token, std::optional<Token> proposed) {
  text_.push_back(token);
  for (const auto& drafter : drafters_) drafter->observe(text_, drafter.get() == drafter_ ? proposed : std::nullopt);
}

void DecodeLoop::record(const CostModel::Work& work, Clock::time_point since) {
  if (drafters_.empty() || has_unread_tokens_) return;
  unshared_times_.emplace_back(work, std::chrono::nanoseconds(Clock::now() - since).count());
}

// All ranks go by the clock of rank 0, and so draft alike.
void DecodeLoop::share_times() {
  std::vector<int64_t> times;
  for (const auto& [work, time] : unshared_times_) times.push_back(time);
  times = decoder_.ranks().agree_on(std::move(times));
  for (size_t i = 0; i < times.size(); ++i) costs_.record(unshared_times_[i].first, times[i]);
  unshared_times_.clear();
}

}  // namespace pomona::generation
