#include "generation/speech/features.h"

#include "generation/calls.h"

namespace pomona::generation {
namespace {

constexpr float kRange = 2;  // How far below the loudest one a feature can lie, which is 80 dB.

Matrix log_mel(Model& model, const Speech& speech, std::vector<float> samples) {
  samples.resize(speech.window);
  Matrix bins = call_for_rows(model, kLogMelMethod, {tensor_of(samples, {1, int64_t(speech.window)}, "float32")});
  if (bins.columns != speech.window / speech.hop) fail("The method ", kLogMelMethod, " gives too few frames.");
  return bins;
}

// The window that starts at `start`, of the recording with `margin` samples mirrored onto each end.
std::vector<float> mirrored_window(std::span<const float> samples, int64_t start, int64_t margin, size_t window) {
  const int64_t last = samples.size() - 1;
  std::vector<float> part;
  for (int64_t at = start - margin; part.size() < window && at <= last + margin; ++at) {
    part.push_back(samples[last - std::abs(last - std::abs(at))]);
  }
  return part;
}

}  // namespace

std::vector<float> Features::slice(size_t first, size_t count) const {
  std::vector<float> part(bins * count);
  for (size_t bin = 0; bin < bins; ++bin) {
    std::copy_n(&values[bin * frames + first], std::min(count, frames - first), &part[bin * count]);
  }
  return part;
}

Features features_of(Model& model, const Speech& speech, std::span<const float> samples) {
  if (samples.size() <= speech.window) {
    Matrix bins = log_mel(model, speech, {samples.begin(), samples.end()});
    return {bins.rows(), bins.columns, std::move(bins.values)};
  }
  // The frames at a window's ends read past it. So the windows overlap, and each gives only its inner frames.
  const size_t edge = (speech.reach + speech.hop - 1) / speech.hop, inner = speech.window / speech.hop - 2 * edge;
  Features all{0, samples.size() / speech.hop, {}};
  for (size_t first = 0; first < all.frames; first += inner) {
    check_interruption();
    Matrix bins =
        log_mel(model, speech, mirrored_window(samples, first * speech.hop, edge * speech.hop, speech.window));
    all.bins = bins.rows();
    all.values.resize(all.bins * all.frames);
    for (size_t bin = 0; bin < all.bins; ++bin) {
      std::copy_n(&bins.row(bin)[edge], std::min(inner, all.frames - first), &all.values[bin * all.frames + first]);
    }
  }
  const float least = std::ranges::max(all.values) - kRange;
  for (float& value : all.values) value = std::max(value, least);
  return all;
}

}  // namespace pomona::generation
