#include "generation/images/resize.h"

#include <cmath>
#include <numbers>
#include <numeric>

#include "core/error.h"

namespace pomona::generation {
namespace {

constexpr size_t kChannels = 3, kLongestSide = 1 << 16;

struct Filter {
  double support;
  double (*weight)(double distance);
};

double sinc(double x) { return x == 0 ? 1 : std::sin(x * std::numbers::pi) / (x * std::numbers::pi); }
double linear(double x) { return 1 - x; }
double cubic(double x) { return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((-0.5 * x + 2.5) * x - 4) * x + 2; }
double lanczos(double x) { return sinc(x) * sinc(x / 3); }

Filter filter_called(const std::string& name) {
  if (name == "bilinear") return {1, linear};
  if (name == "bicubic") return {2, cubic};
  if (name == "lanczos") return {3, lanczos};
  fail("The task descriptor is damaged: it has the image filter ", name, ".");
}

// The weights of one axis, in fixed point, for the middle `kept` of `to` outputs.
class Kernel {
 public:
  struct Taps {
    size_t first;
    std::vector<int16_t> weights;
  };

  Kernel(const Filter& filter, size_t from, size_t to, size_t kept) {
    const double scale = double(from) / to, stretch = std::max(scale, 1.0), reach = filter.support * stretch;
    const size_t skipped = (to - kept) / 2;
    std::vector<std::vector<double>> exact;
    double largest = 0;
    for (size_t output = 0; output < to; ++output) {
      const double center = scale * (output + 0.5);
      const size_t first = std::max(center - reach + 0.5, 0.0), end = std::min<size_t>(center + reach + 0.5, from);
      std::vector<double> weights;
      for (size_t input = first; input < end; ++input) {
        const double distance = std::abs(input - center + 0.5) / stretch;
        weights.push_back(distance < filter.support ? filter.weight(distance) : 0);
      }
      const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
      for (double& weight : weights) largest = std::max(largest, weight /= total);
      if (output < skipped || output >= skipped + kept) continue;
      taps.push_back({first, {}});
      exact.push_back(std::move(weights));
    }
    while (bits_ < 22 && std::lround(std::ldexp(largest, bits_ + 1)) <= INT16_MAX) ++bits_;
    for (size_t i = 0; i < kept; ++i) {
      for (double weight : exact[i]) taps[i].weights.push_back(std::lround(std::ldexp(weight, bits_)));
    }
  }

  uint8_t rounded(int32_t sum) const { return std::clamp((sum + (1 << (bits_ - 1))) >> bits_, 0, 255); }

  std::vector<Taps> taps;

 private:
  int bits_ = 0;
};

void validate(const Pixels& pixels) {
  if (!pixels.data || !pixels.width || !pixels.height || std::max(pixels.width, pixels.height) > kLongestSide) {
    fail("The image is ", pixels.width, " by ", pixels.height, " pixels. Each side must be from 1 to ", kLongestSide,
         ".");
  }
  if (pixels.bytes_per_pixel != 3 && pixels.bytes_per_pixel != 4) {
    fail("A pixel must have 3 or 4 bytes, not ", pixels.bytes_per_pixel, ".");
  }
  if (pixels.bytes_per_row < pixels.width * pixels.bytes_per_pixel) {
    fail("A row of ", pixels.bytes_per_row, " bytes cannot hold ", pixels.width, " pixels.");
  }
}

std::vector<uint8_t> resize_rows(const Pixels& pixels, const Kernel& kernel) {
  std::vector<uint8_t> rows(pixels.height * kernel.taps.size() * kChannels);
  uint8_t* output = rows.data();
  for (size_t row = 0; row < pixels.height; ++row) {
    for (const auto& [first, weights] : kernel.taps) {
      const uint8_t* pixel = pixels.data + row * pixels.bytes_per_row + first * pixels.bytes_per_pixel;
      int32_t red = 0, green = 0, blue = 0;
      for (int32_t weight : weights) {
        red += weight * pixel[0], green += weight * pixel[1], blue += weight * pixel[2];
        pixel += pixels.bytes_per_pixel;
      }
      for (int32_t sum : {red, green, blue}) *output++ = kernel.rounded(sum);
    }
  }
  return rows;
}

void resize_columns(const std::vector<uint8_t>& rows, size_t row_size, const Kernel& kernel, uint8_t* output) {
  for (const auto& [first, weights] : kernel.taps) {
    std::vector<int32_t> sums(row_size);
    const uint8_t* row = rows.data() + first * row_size;
    for (int32_t weight : weights) {
      for (size_t i = 0; i < row_size; ++i) sums[i] += weight * row[i];
      row += row_size;
    }
    for (int32_t sum : sums) *output++ = kernel.rounded(sum);
  }
}

}  // namespace

Array resized(const Pixels& pixels, const Resizing& target) {
  validate(pixels);
  const Filter filter = filter_called(target.filter);
  size_t width = target.width, height = target.height;
  if (const auto& edge = target.shortest_edge) {
    const size_t shorter = std::min(pixels.width, pixels.height);
    width = std::max(width, *edge * pixels.width / shorter);
    height = std::max(height, *edge * pixels.height / shorter);
  }
  Array result = Array::allocate("uint8", {int64_t(target.height), int64_t(target.width), kChannels});
  resize_columns(resize_rows(pixels, Kernel(filter, pixels.width, width, target.width)), target.width * kChannels,
                 Kernel(filter, pixels.height, height, target.height), static_cast<uint8_t*>(result.data));
  return result;
}

}  // namespace pomona::generation
