// What the loudness of audio says about whether anybody speaks. Whisper makes up words for silence.
#pragma once

#include <cstddef>
#include <span>

namespace pomona::generation {

// How many samples come before the first that can be heard: all of them, for digital silence.
size_t leading_silence(std::span<const float> samples);

// Whether its loudness hardly changes, as that of hiss or hum. That of speech changes with each syllable.
bool is_steady(std::span<const float> samples, size_t sampling_rate);

}  // namespace pomona::generation
