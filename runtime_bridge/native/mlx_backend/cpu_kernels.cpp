#include "mlx_backend/cpu_kernels.h"

#include <mlx/backend/common/utils.h>
#include <mlx/backend/cpu/encoder.h>
#include <mlx/fast.h>
#include <mlx/ops.h>
#include <mlx/primitives.h>

#include <algorithm>
#include <bit>
#include <cmath>

namespace pomona::mlx {
namespace {

// The rows along an array's last axis, whatever its strides.
template <typename T>
class Rows {
 public:
  explicit Rows(const mx::array& array) : array_(array) {}

  // Valid until the next call.
  const T* operator[](size_t row) {
    int width = array_.shape(-1);
    int64_t step = array_.strides().back();
    const T* first = array_.data<T>() + mx::elem_to_loc(row * width, array_.shape(), array_.strides());
    if (step == 1) return first;
    copy_.resize(width);
    for (int i = 0; i < width; ++i) copy_[i] = first[i * step];
    return copy_.data();
  }

 private:
  const mx::array& array_;
  std::vector<T> copy_;
};

// Fills a dense result, which is `rows` by `width`.
using Kernel = std::function<void(const Arrays& inputs, float* result, size_t rows, int width)>;

class RowKernel : public mx::UnaryPrimitive {
 public:
  RowKernel(mx::Stream stream, Kernel kernel) : UnaryPrimitive(stream), kernel_(std::move(kernel)) {}

  const char* name() const override { return "RowKernel"; }

  void eval_gpu(const Arrays&, mx::array&) override { fail("A CPU kernel was sent to the GPU."); }

  void eval_cpu(const Arrays& inputs, mx::array& result) override {
    result.set_data(mx::allocator::malloc(result.nbytes()));
    Arrays views;  // MLX keeps the memory alive. A strong reference would stop it from being reused.
    for (const auto& input : inputs) views.push_back(mx::array::unsafe_weak_copy(input));
    int width = result.shape(-1);
    mx::cpu::get_command_encoder(stream()).dispatch([kernel = kernel_, views = std::move(views),
                                                     data = result.data<float>(), rows = result.size() / width,
                                                     width] { kernel(views, data, rows, width); });
  }

 private:
  Kernel kernel_;
};

bool has_kernel(mx::Stream stream, const mx::array& x) {
  return !works_like_metal(stream) && x.dtype() == mx::float32 && x.ndim() && x.size();
}

mx::array launch(mx::Stream stream, Arrays inputs, Kernel kernel, mx::Shape shape = {}) {
  if (shape.empty()) shape = inputs[0].shape();
  return mx::array(shape, mx::float32, std::make_shared<RowKernel>(stream, std::move(kernel)), std::move(inputs));
}

// e^x as 2^n * e^r, with a series for e^r. It has no branch and no call, so that a loop over it is vectorized.
inline float exponential(float x) {
  constexpr float kRounder = 0x1.8p23f;  // Adding this leaves the nearest integer in the lowest bits.
  float bounded = x < -87 ? -87 : x > 88 ? 88 : x;
  float shifted = bounded * 1.44269504f + kRounder, n = shifted - kRounder;
  float r = (bounded - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts, the first of them exact.
  float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
  float power = std::bit_cast<float>((std::bit_cast<uint32_t>(shifted) + 127) << 23);
  return x > 88 ? INFINITY : series * power;
}

bool is_vector(const mx::array& x, mx::Dtype dtype, int length) {
  return x.dtype() == dtype && x.ndim() == 1 && x.shape(0) == length;
}

}  // namespace

mx::array sigmoid(mx::Stream stream, mx::array x) {
  if (!has_kernel(stream, x)) return mx::sigmoid(x, stream);
  return launch(stream, {x}, [](const Arrays& inputs, float* result, size_t rows, int width) {
    Rows<float> all(inputs[0]);
    for (size_t row = 0; row < rows; ++row, result += width) {
      const float* x = all[row];
      for (int i = 0; i < width; ++i) result[i] = 1 / (1 + exponential(-x[i]));
    }
  });
}

mx::array rms_norm(mx::Stream stream, mx::array x, std::optional<mx::array> weight, float eps) {
  if (!has_kernel(stream, x) || !weight || !is_vector(*weight, mx::float32, x.shape(-1))) {
    return mx::fast::rms_norm(x, weight, eps, stream);
  }
  return launch(stream, {x, *weight}, [eps](const Arrays& inputs, float* result, size_t rows, int width) {
    Rows<float> all(inputs[0]), weights(inputs[1]);
    const float* weight = weights[0];
    for (size_t row = 0; row < rows; ++row, result += width) {
      const float* x = all[row];
      double sum = 0;
      for (int i = 0; i < width; ++i) sum += x[i] * x[i];
      float scale = 1 / std::sqrt(float(sum / width) + eps);
      for (int i = 0; i < width; ++i) result[i] = x[i] * scale * weight[i];
    }
  });
}

mx::array rope(mx::Stream stream, mx::array x, int dims, mx::array offsets, mx::array periods) {
  int half = dims / 2;
  if (!has_kernel(stream, x) || x.ndim() != 4 || x.shape(2) != 1 || half < 1 || dims > x.shape(3) ||
      !is_vector(offsets, mx::int32, x.shape(0)) || !is_vector(periods, mx::float32, half)) {
    return mx::fast::rope(x, dims, false, std::nullopt, 1, offsets, periods, stream);
  }
  return launch(stream, {x, offsets, periods}, [half](const Arrays& inputs, float* result, size_t rows, int width) {
    Rows<float> all(inputs[0]), periods(inputs[2]);
    Rows<int32_t> offsets(inputs[1]);
    const float* period = periods[0];
    const int32_t* offset = offsets[0];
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

mx::array convolution(mx::Stream stream, mx::array x, mx::array weight, std::vector<int> stride, std::vector<int> low,
                      std::vector<int> high, std::vector<int> dilation, std::vector<int> spread, int groups) {
  // Unevaluated, this costs nothing. It checks the arguments, and gives the shape.
  mx::array general = mx::conv_general(x, weight, stride, low, high, dilation, spread, groups, false, stream);
  bool is_planar = x.ndim() == 4 && stride.size() == 2 && low.size() == 2 && dilation.size() == 2;
  if (!has_kernel(stream, x) || !is_planar || groups != 1 || spread != std::vector{1, 1} || !general.size())
    return general;

  // One row for each output pixel, with the window that it sees. The convolution is then a matrix product.
  mx::Shape shape = general.shape(), window = weight.shape();
  shape.back() = int(weight.size() / window[0]);
  auto gather = [=](const Arrays& inputs, float* result, size_t rows, int) {
    const mx::array& image = inputs[0];
    const auto& step = image.strides();
    for (size_t row = 0; row < rows; ++row) {
      int64_t top = int64_t(row / shape[2] % shape[1]) * stride[0] - low[0],
              left = int64_t(row % shape[2]) * stride[1] - low[1];
      const float* first = image.data<float>() + int64_t(row / shape[2] / shape[1]) * step[0];
      for (int i = 0; i < window[1]; ++i) {
        for (int j = 0; j < window[2]; ++j, result += window[3]) {
          int64_t y = top + i * dilation[0], x = left + j * dilation[1];
          if (y < 0 || y >= image.shape()[1] || x < 0 || x >= image.shape()[2]) {
            std::fill_n(result, window[3], 0.f);
            continue;
          }
          const float* pixel = first + y * step[1] + x * step[2];
          if (step[3] == 1) {
            std::copy_n(pixel, window[3], result);
          } else {
            for (int channel = 0; channel < window[3]; ++channel) result[channel] = pixel[channel * step[3]];
          }
        }
      }
    }
  };
  mx::array columns = mx::transpose(mx::reshape(weight, {window[0], shape.back()}, stream), stream);
  return mx::matmul(launch(stream, {x}, gather, shape), columns, stream);
}

}  // namespace pomona::mlx
