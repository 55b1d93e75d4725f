#include "mlx_backend/cpu_kernels.h"

#include <dlfcn.h>
#include <mlx/backend/common/utils.h>
#include <mlx/backend/cpu/encoder.h>
#include <mlx/fast.h>
#include <mlx/ops.h>
#include <mlx/primitives.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <memory>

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

// The matrix product of whichever BLAS MLX has, which an app then need not link by name.
auto sgemm() {
  using Product = void(int, int, int, int, int, int, float, const float*, int, const float*, int, float, float*, int);
  static auto* found = reinterpret_cast<Product*>(dlsym(RTLD_DEFAULT, "cblas_sgemm"));
  return found;
}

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
  bool is_plain = is_planar && groups == 1 && spread == std::vector{1, 1} && weight.dtype() == mx::float32;
  if (!has_kernel(stream, x) || !is_plain || !general.size() || !weight.size() || !sgemm()) return general;

  // With one row for each output pixel, holding the window that it sees, the convolution is a matrix product.
  // The rows are made a few at a time, so that the product finds them in the cache.
  Windows windows{x.shape(), weight.shape(), general.shape(), stride, low, dilation};
  auto multiply = [windows](const Arrays& inputs, float* result, size_t rows, int width) {
    constexpr int kRowMajor = 101, kPlain = 111, kTransposed = 112;
    constexpr size_t kMostRows = 1024;
    int depth = int(inputs[1].size() / width);
    size_t tiles = (rows + kMostRows - 1) / kMostRows, height = (rows + tiles - 1) / tiles;
    auto tile = std::make_unique_for_overwrite<float[]>(height * depth);
    for (size_t first = 0; first < rows; first += height) {
      size_t count = std::min(height, rows - first);
      for (size_t row = 0; row < count; ++row) windows.copy(inputs[0].data<float>(), first + row, &tile[row * depth]);
      sgemm()(kRowMajor, kPlain, kTransposed, int(count), width, depth, 1, tile.get(), depth, inputs[1].data<float>(),
              depth, 0, result + first * width, width);
    }
  };
  Arrays dense = {mx::contiguous(x, false, stream), mx::contiguous(weight, false, stream)};
  return launch(stream, std::move(dense), multiply, general.shape());
}

}  // namespace pomona::mlx
