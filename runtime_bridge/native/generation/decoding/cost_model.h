// What the steps of speculative decoding take on this machine, so that the loop drafts only where that pays.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <string>

namespace pomona::generation {

// The answers of one model share it, from any thread. A cost is in units of a forward pass over one token.
class CostModel {
 public:
  // What is timed: a forward pass with a draft of some length, or a drafter's making of that draft.
  struct Work {
    std::string kind;
    size_t draft_length;

    auto operator<=>(const Work&) const = default;
  };
  static inline const std::string kPass = "forward pass", kUnrolled = "unrolled pass";

  void record(const Work& work, int64_t nanoseconds);

  // Whether the unit has been measured lately. Until then, nothing can tell whether a draft pays.
  bool knows_plain_pass() const { return median({kPass, 0}).has_value(); }
  double verifying(size_t draft_length) const;
  // Until it has been measured, drafting counts as free, so that each drafter gets its try.
  double drafting(const std::string& drafter, size_t draft_length) const;
  double unrolling(size_t draft_length) const;

 private:
  std::optional<double> measured(const Work& work) const;
  std::optional<int64_t> median(const Work& work) const;

  struct Times {
    std::deque<int64_t> latest;
    size_t recorded_at = 0;  // By the count of all records.
  };

  mutable std::mutex mutex_;
  std::map<Work, Times> times_;
  size_t records_ = 0;
};

}  // namespace pomona::generation
