// Resizes 8-bit pixels to the bytes that torchvision gives, which is what transformers' image processors call.
#pragma once

#include "core/values.h"
#include "generation/task.h"

namespace pomona::generation {

// Borrowed rows of RGB pixels, from the top. A fourth byte of a pixel is ignored.
struct Pixels {
  const uint8_t* data;
  size_t width, height, bytes_per_pixel, bytes_per_row;
};

// uint8 [height, width, 3]. Its memory is that of the source's height at the target's width.
Array resized(const Pixels& pixels, const Resizing& target);

}  // namespace pomona::generation
