#include "generation/speech/timestamps.h"

#include <cmath>

#include "core/error.h"
#include "generation/decoding/sampling.h"

namespace pomona::generation {
namespace {

// Bans the tokens from `first` up to, and without, `stop`, as far as there are any.
void ban(std::span<float> logits, size_t first = 0, size_t stop = SIZE_MAX) {
  for (size_t at = first; at < std::min(stop, logits.size()); ++at) logits[at] = -INFINITY;
}

// Each segment lies between two timestamps, which never go back.
class TimestampRule final : public LogitRule {
 public:
  TimestampRule(const Speech& speech, Token end_of_text, size_t prompt_length)
      : zero_(speech.no_timestamps_id + 1),
        latest_first_(speech.max_first_timestamp),
        end_of_text_(end_of_text),
        prompt_length_(prompt_length) {}

  void apply(std::span<float> logits, TokenSpan text) override {
    if (size_t(zero_) >= logits.size())
      fail("The model has no timestamp tokens, so it takes only one window of audio.");
    const auto words = logits.first(zero_), times = logits.subspan(zero_);
    const TokenSpan answer = text.subspan(prompt_length_);
    const auto last_time = std::find_if(answer.rbegin(), answer.rend(), [&](Token each) { return each >= zero_; });
    const size_t reached = last_time == answer.rend() ? 0 : *last_time - zero_;
    words.back() = -INFINITY;
    if (answer.empty()) {
      ban(words);
      if (latest_first_) ban(times, *latest_first_ + 1);
    } else if (answer.back() < zero_) {  // Within a segment.
      ban(times, 0, reached + 1);
    } else if (answer.size() == 1 || answer.end()[-2] >= zero_) {  // At its start.
      ban(times);
    } else {  // After its end comes the next one's start, or the stop token.
      ban(words, 0, end_of_text_);
      ban(times, 0, reached);
    }
    if (log_sum_exp(times) > std::ranges::max(words)) ban(words);
  }

 private:
  Token zero_;
  std::optional<size_t> latest_first_;
  Token end_of_text_;
  size_t prompt_length_;
};

}  // namespace

std::unique_ptr<LogitRule> timestamp_rule(const Speech& speech, Token end_of_text, size_t prompt_length) {
  return std::make_unique<TimestampRule>(speech, end_of_text, prompt_length);
}

WindowSegments split_at_timestamps(const Speech& speech, TokenSpan answer) {
  auto is_time = [&](size_t at) { return answer[at] > speech.no_timestamps_id; };
  auto time = [&](size_t at) { return size_t(answer[at] - speech.no_timestamps_id - 1) * speech.tick; };
  std::vector<size_t> cuts{0};
  for (size_t at = 1; at < answer.size(); ++at) {
    if (is_time(at - 1) && is_time(at)) cuts.push_back(at);
  }
  const bool is_whole = cuts.size() == 1 || (is_time(answer.size() - 1) && !is_time(answer.size() - 2));
  WindowSegments found{{}, is_whole || !time(cuts.back() - 1) ? speech.window : time(cuts.back() - 1)};
  if (is_whole) cuts.push_back(answer.size());
  for (size_t i = 1; i < cuts.size(); ++i) {
    std::vector<size_t> times;
    Tokens words;
    for (size_t at = cuts[i - 1]; at < cuts[i]; ++at)
      is_time(at) ? times.push_back(time(at)) : words.push_back(answer[at]);
    if (words.empty()) continue;
    found.segments.push_back({times.empty() ? 0 : times[0], times.size() > 1 ? times.back() : speech.window, words});
  }
  return found;
}

}  // namespace pomona::generation
