#include "generation/decoding/cost_model.h"

#include <algorithm>

namespace pomona::generation {
namespace {

constexpr size_t kTimesKept = 5;
// After so many records of other work, a time is measured again: the text has grown, or the device was busy back then.
constexpr size_t kStaleAfter = 512;
// What one more row adds to a pass before it has been measured. Reports from Apple GPUs give 0.04 to 0.07 in half
// precision, and 0.2 or more in int4.
constexpr double kCostOfRow = 0.1;

}  // namespace

void CostModel::record(const Work& work, int64_t nanoseconds) {
  std::lock_guard lock(mutex_);
  auto& [times, recorded_at] = times_[work];
  if (records_ - recorded_at > kStaleAfter) times.clear();
  recorded_at = ++records_;
  times.push_back(std::max<int64_t>(nanoseconds, 1));
  if (times.size() > kTimesKept) times.pop_front();
}

// The first pass of a length may compile, so one time is not enough.
std::optional<int64_t> CostModel::median(const Work& work) const {
  std::lock_guard lock(mutex_);
  auto found = times_.find(work);
  if (found == times_.end()) return std::nullopt;
  auto [times, recorded_at] = found->second;
  if (times.size() < 2 || records_ - recorded_at > kStaleAfter) return std::nullopt;
  std::ranges::sort(times);
  return times[(times.size() - 1) / 2];
}

std::optional<double> CostModel::measured(const Work& work) const {
  auto time = median(work), plain = median({kPass, 0});
  return time && plain ? std::optional(double(*time) / *plain) : std::nullopt;
}

double CostModel::verifying(size_t draft_length) const {
  for (size_t shorter = draft_length; shorter > 0; --shorter) {
    if (auto cost = measured({kPass, shorter})) return *cost + kCostOfRow * (draft_length - shorter);
  }
  return 1 + kCostOfRow * draft_length;
}

double CostModel::drafting(const std::string& drafter, size_t draft_length) const {
  for (size_t shorter = draft_length; shorter > 0; --shorter) {
    if (auto cost = measured({drafter, shorter})) return *cost * draft_length / shorter;
  }
  return 0;
}

double CostModel::unrolling(size_t draft_length) const { return measured({kUnrolled, draft_length}).value_or(1); }

}  // namespace pomona::generation
