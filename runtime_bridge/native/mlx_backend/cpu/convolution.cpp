// 2-D convolution, as a matmul of the windows that the result's pixels see.

#include <mlx/ops.h>

#include <algorithm>

#include "mlx_backend/cpu/kernels.h"
#include "mlx_backend/cpu/launch.h"
#include "mlx_backend/cpu/rows.h"

namespace pomona::mlx::cpu {
namespace {

// What each pixel of a 2-D convolution's result sees of a dense image. All shapes have the channels last.
struct Windows {
  mx::Shape image, kernel, result;
  std::vector<int> stride, padding, dilation;

  void copy(const float* images, size_t pixel, float* window) const {
    int64_t top = int64_t(pixel / result[2] % result[1]) * stride[0] - padding[0];
    int64_t left = int64_t(pixel % result[2]) * stride[1] - padding[1];
    int64_t batch = pixel / result[2] / result[1], channels = image[3];
    bool is_one_run = dilation[1] == 1 && left >= 0 && left + kernel[2] <= image[2];
    int run = is_one_run ? kernel[2] : 1;
    for (int64_t i = 0; i < kernel[1]; ++i) {
      for (int64_t j = 0; j < kernel[2]; j += run, window += run * channels) {
        int64_t y = top + i * dilation[0], x = left + j * dilation[1];
        if (y < 0 || y >= image[1] || x < 0 || x >= image[2]) {
          std::fill_n(window, run * channels, 0.f);
        } else {
          std::copy_n(images + ((batch * image[1] + y) * image[2] + x) * channels, run * channels, window);
        }
      }
    }
  }
};

}  // namespace

mx::array convolution(mx::Stream stream, mx::array x, mx::array weight, std::vector<int> stride, std::vector<int> low,
                      std::vector<int> high, std::vector<int> dilation, std::vector<int> spread, int groups) {
  // Unevaluated, this costs nothing. It checks the arguments, and gives the shape.
  mx::array general = mx::conv_general(x, weight, stride, low, high, dilation, spread, groups, false, stream);
  bool is_planar = x.ndim() == 4 && stride.size() == 2 && low.size() == 2 && dilation.size() == 2;
  bool is_plain = is_planar && groups == 1 && spread == std::vector{1, 1} && weight.dtype() == x.dtype();
  if (!has_kernel(stream, x) || !is_plain || !general.size() || !weight.size() || !can_multiply()) return general;

  // The windows are gathered a few at a time, so that the matmul finds them in the cache.
  Windows windows{x.shape(), weight.shape(), general.shape(), stride, low, dilation};
  auto kernel = [windows](const Arrays& inputs, float* result, size_t rows, int width) {
    constexpr size_t kMostRows = 1024;
    int depth = int(inputs[1].size() / width);
    Matrix filters{inputs[1].data<float>(), width, depth, depth};
    size_t tiles = (rows + kMostRows - 1) / kMostRows, height = (rows + tiles - 1) / tiles;
    Scratch scratch;
    float* tile = scratch(height * depth);
    for (size_t first = 0; first < rows; first += height) {
      size_t count = std::min(height, rows - first);
      for (size_t row = 0; row < count; ++row) windows.copy(inputs[0].data<float>(), first + row, tile + row * depth);
      multiply({tile, int(count), depth, depth}, filters.transposed(), result + first * width, width);
    }
  };
  auto dense = [&](const mx::array& each) {
    return mx::contiguous(mx::astype(each, mx::float32, stream), false, stream);
  };
  return mx::astype(launch(stream, {dense(x), dense(weight)}, kernel, general.shape()), x.dtype(), stream);
}

}  // namespace pomona::mlx::cpu
