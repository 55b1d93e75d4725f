// A number as one of MLX's sizes, which have 32 bits.
#pragma once

#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"

namespace pomona::mlx {

inline int32_t extent(Number number) {
  int64_t size = integer(number);
  if (!std::in_range<int32_t>(size)) fail("The size ", size, " is past MLX's limit of 2^31 - 1.");
  return int32_t(size);
}

}  // namespace pomona::mlx
