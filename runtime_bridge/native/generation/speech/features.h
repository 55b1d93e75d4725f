// A recording of any length as Whisper's log-mel features, through the file's method for one window.
#pragma once

#include "generation/task.h"

namespace pomona::generation {

// As transformers' processor gives them.
struct Features {
  size_t bins = 0, frames = 0;
  std::vector<float> values;  // Bin by bin.

  // `count` frames from `first` on, with zeros past the end.
  std::vector<float> slice(size_t first, size_t count) const;
};

// Silence fills up a recording that is shorter than a window.
Features features_of(Model& model, const Speech& speech, std::span<const float> samples);

}  // namespace pomona::generation
