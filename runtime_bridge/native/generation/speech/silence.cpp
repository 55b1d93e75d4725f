#include "generation/speech/silence.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace pomona::generation {
namespace {

constexpr float kLeastAudible = 1e-4f;  // -80 dB, which is 3 steps of 16-bit audio.
constexpr size_t kBlocksPerSecond = 10;
constexpr double kSteadyPowerRatio = 4;  // 6 dB.

}  // namespace

size_t leading_silence(std::span<const float> samples) {
  return std::ranges::find_if(samples, [](float x) { return std::abs(x) >= kLeastAudible; }) - samples.begin();
}

bool is_steady(std::span<const float> samples, size_t sampling_rate) {
  const size_t size = std::max<size_t>(sampling_rate / kBlocksPerSecond, 1);
  std::vector<double> powers;
  for (size_t at = 0; at < samples.size(); at += size) {
    const auto block = samples.subspan(at, std::min(size, samples.size() - at));
    if (leading_silence(block) == block.size()) continue;
    powers.push_back(std::inner_product(block.begin(), block.end(), block.begin(), 0.0) / size);
  }
  std::ranges::sort(powers);
  // A word or two between stretches of digital silence are too short to tell.
  return powers.size() >= kBlocksPerSecond && powers.back() < kSteadyPowerRatio * powers[powers.size() / 2];
}

}  // namespace pomona::generation
