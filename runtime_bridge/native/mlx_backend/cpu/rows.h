// Reads an evaluated array as rows of floats, whatever its strides.
#pragma once

#include <memory>

#include "mlx_backend/cpu/math.h"
#include "mlx_backend/frame.h"

namespace pomona::mlx::cpu {

// Memory for floats that is kept from one use to the next, and never cleared.
class Scratch {
 public:
  float* operator()(size_t count) {
    if (count > count_) data_ = std::make_unique_for_overwrite<float[]>(count_ = count);
    return data_.get();
  }

 private:
  std::unique_ptr<float[]> data_;
  size_t count_ = 0;
};

// The rows lie along the last axis, and are numbered through all the others. The array is of float32, half precision,
// int32 or bool. What is returned is valid until the next call.
class Rows {
 public:
  explicit Rows(const mx::array& array) : array_(array), width_(array.shape(-1)) {}

  Matrix block(size_t first, int count);
  const float* operator[](size_t row) { return block(row, 1).data; }

 private:
  int64_t place(size_t row) const;
  void convert(size_t row, float* result) const;

  const mx::array& array_;
  int width_;
  Scratch copy_;
};

}  // namespace pomona::mlx::cpu
