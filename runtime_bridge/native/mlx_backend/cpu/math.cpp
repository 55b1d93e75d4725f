#include "mlx_backend/cpu/math.h"

#include <dlfcn.h>

#include <bit>
#include <cmath>
#include <cstdint>

// The functions of one number have no branch and no call, so that a loop over them is vectorized.
#define POMONA_INLINE [[gnu::always_inline]] inline

namespace pomona::mlx::cpu {
namespace {

// The coefficients start with the constant one.
template <typename... Floats>
POMONA_INLINE float polynomial(float x, float first, Floats... rest) {
  if constexpr (sizeof...(rest)) return first + x * polynomial(x, rest...);
  return first;
}

POMONA_INLINE float power_of_two(int32_t n) { return std::bit_cast<float>(uint32_t(n + 127) << 23); }

// e^x as 2^n * e^r, with a series for e^r.
POMONA_INLINE float exponential(float x) {
  constexpr float kRounder = 0x1.8p23f;  // Adding this leaves the nearest integer in the lowest bits.
  bool vanishes = x < -104;              // Masks make these common, and an underflow is slow.
  float bounded = vanishes ? 0 : x > 89 ? 89 : x;
  float shifted = bounded * 1.44269504f + kRounder, n = shifted - kRounder;
  float r = (bounded - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts, the first of them exact.
  float series = polynomial(r, 1, 1.f, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f);
  int32_t whole = int16_t(std::bit_cast<uint32_t>(shifted)), half = whole >> 1;  // 2^n itself may be out of range.
  return vanishes ? 0 : series * power_of_two(half) * power_of_two(whole - half);
}

// The polynomials are fits of erf(x) / x up to 1, and of log(1 - erf(x)) from there to 4, where erf rounds to 1.
POMONA_INLINE float error_function(float x) {
  float size = std::abs(x), beyond = (size > 4 ? 4 : size) - 1;
  float near = polynomial(x * x, 1.12837917f, -0.376126267f, 0.112835947f, -0.026854212f, 5.18908742e-3f,
                          -8.01686429e-4f, 7.87587508e-5f);
  float far = polynomial(beyond, -1.84960557f, -2.63896421f, -0.843144811f, -0.0414003315f, 9.72380152e-3f,
                         -1.70319256e-3f, 1.53137586e-4f);
  return size < 1 ? x * near : std::copysign(1 - exponential(far), x);
}

// The matmul of whichever BLAS MLX has, which an app then need not link by name.
auto sgemm() {
  using Product = void(int, int, int, int, int, int, float, const float*, int, const float*, int, float, float*, int);
  static auto* found = reinterpret_cast<Product*>(dlsym(RTLD_DEFAULT, "cblas_sgemm"));
  return found;
}

}  // namespace

POMONA_VECTORIZED void sigmoid_of(const float* x, float* result, int count) {
  for (int i = 0; i < count; ++i) result[i] = 1 / (1 + exponential(-x[i]));
}

POMONA_VECTORIZED void erf_of(const float* x, float* result, int count) {
  for (int i = 0; i < count; ++i) result[i] = error_function(x[i]);
}

POMONA_VECTORIZED void softmax_of(const float* x, float* result, int count) {
  float largest = -INFINITY;  // It may pass over a NaN, which still reaches every result through the sum.
#pragma omp simd reduction(max : largest)
  for (int i = 0; i < count; ++i) largest = x[i] > largest ? x[i] : largest;
  for (int i = 0; i < count; ++i) result[i] = exponential(x[i] - largest);
  float scale = 1 / sum_of(result, count);
  for (int i = 0; i < count; ++i) result[i] *= scale;
}

POMONA_VECTORIZED double sum_of(const float* x, int count) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < count; ++i) sum += x[i];
  return sum;
}

POMONA_VECTORIZED float mean_square_of(const float* x, float center, int count) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < count; ++i) sum += (x[i] - center) * (x[i] - center);
  return sum / count;
}

void multiply(Matrix a, Matrix b, float* result, int stride, float factor, float kept) {
  constexpr int kRowMajor = 101, kPlain = 111, kTransposed = 112;
  sgemm()(kRowMajor, a.is_transposed ? kTransposed : kPlain, b.is_transposed ? kTransposed : kPlain, a.rows, b.columns,
          a.columns, factor, a.data, a.stride, b.data, b.stride, kept, result, stride);
}

bool can_multiply() { return sgemm(); }

}  // namespace pomona::mlx::cpu
