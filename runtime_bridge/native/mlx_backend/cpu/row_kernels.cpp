// The kernels that make each row of the result from one row of the input.

#include <algorithm>
#include <cmath>

#include "mlx_backend/cpu/kernels.h"
#include "mlx_backend/cpu/launch.h"
#include "mlx_backend/cpu/rows.h"

namespace pomona::mlx::cpu {
namespace {

MaybeArray for_each_row(mx::Stream stream, const mx::array& x, void (*apply)(const float*, float*, int)) {
  if (!has_kernel(stream, x)) return std::nullopt;
  return launch(stream, {x}, [apply](const Arrays& inputs, float* result, size_t rows, int width) {
    Rows all(inputs[0]);
    for (size_t row = 0; row < rows; ++row) apply(all[row], result + row * width, width);
  });
}

bool fits_rows(const MaybeArray& factor, const mx::array& x) {
  return factor && is_vector(*factor, x.dtype(), x.shape(-1));
}

}  // namespace

MaybeArray sigmoid(mx::Stream stream, const mx::array& x) { return for_each_row(stream, x, sigmoid_of); }

MaybeArray erf(mx::Stream stream, const mx::array& x) { return for_each_row(stream, x, erf_of); }

MaybeArray softmax(mx::Stream stream, const mx::array& x, int axis) {
  return axis == -1 ? for_each_row(stream, x, softmax_of) : std::nullopt;
}

MaybeArray rms_norm(mx::Stream stream, mx::array x, MaybeArray weight, float eps) {
  if (!has_kernel(stream, x) || !fits_rows(weight, x)) return std::nullopt;
  return launch(stream, {x, *weight}, [eps](const Arrays& inputs, float* result, size_t rows, int width) {
    Rows all(inputs[0]), weights(inputs[1]);
    const float* weight = weights[0];
    for (size_t row = 0; row < rows; ++row, result += width) {
      const float* x = all[row];
      float scale = 1 / std::sqrt(mean_square_of(x, 0, width) + eps);
      for (int i = 0; i < width; ++i) result[i] = x[i] * scale * weight[i];
    }
  });
}

MaybeArray layer_norm(mx::Stream stream, mx::array x, MaybeArray weight, MaybeArray bias, float eps) {
  if (!has_kernel(stream, x) || !fits_rows(weight, x) || !fits_rows(bias, x)) return std::nullopt;
  return launch(stream, {x, *weight, *bias}, [eps](const Arrays& inputs, float* result, size_t rows, int width) {
    Rows all(inputs[0]), weights(inputs[1]), biases(inputs[2]);
    const float *weight = weights[0], *bias = biases[0];
    for (size_t row = 0; row < rows; ++row, result += width) {
      const float* x = all[row];
      float mean = sum_of(x, width) / width, scale = 1 / std::sqrt(mean_square_of(x, mean, width) + eps);
      for (int i = 0; i < width; ++i) result[i] = (x[i] - mean) * scale * weight[i] + bias[i];
    }
  });
}

MaybeArray rope(mx::Stream stream, mx::array x, int dims, mx::array offsets, mx::array periods) {
  int half = dims / 2;
  if (!has_kernel(stream, x) || x.ndim() != 4 || x.shape(2) != 1 || half < 1 || dims > x.shape(3) ||
      !is_vector(offsets, mx::int32, x.shape(0)) || !is_vector(periods, mx::float32, half)) {
    return std::nullopt;
  }
  return launch(stream, {x, offsets, periods}, [half](const Arrays& inputs, float* result, size_t rows, int width) {
    Rows all(inputs[0]), offsets(inputs[1]), periods(inputs[2]);
    const float *offset = offsets[0], *period = periods[0];
    std::vector<float> cos(half), sin(half);
    for (size_t row = 0, heads = inputs[0].shape(1); row < rows; ++row, result += width) {
      for (int i = 0; row % heads == 0 && i < half; ++i) {
        float angle = offset[row / heads] * (1 / period[i]);
        cos[i] = std::cos(angle);
        sin[i] = std::sin(angle);
      }
      const float* x = all[row];
      for (int i = 0; i < half; ++i) {
        result[i] = x[i] * cos[i] - x[half + i] * sin[i];
        result[half + i] = x[half + i] * cos[i] + x[i] * sin[i];
      }
      std::copy(x + 2 * half, x + width, result + 2 * half);
    }
  });
}

}  // namespace pomona::mlx::cpu
