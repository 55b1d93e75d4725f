// Arithmetic on runs of floats.
#pragma once

#include <cstddef>  // Defines __GLIBC__.

// MLX's Linux wheel and this module are built for any x86-64. This adds a version for AVX2, which is chosen at load.
// Clang makes only one version of a function that a header has declared, and the thread sanitizer crashes in the
// choice.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define POMONA_VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define POMONA_VECTORIZED
#endif

namespace pomona::mlx::cpu {

// `result` may be `x`.
void sigmoid_of(const float* x, float* result, int count);
void erf_of(const float* x, float* result, int count);
void softmax_of(const float* x, float* result, int count);

double sum_of(const float* x, int count);
float mean_square_of(const float* x, float center, int count);  // Of the distances from `center`.

struct Matrix {
  const float* data;
  int rows, columns;
  int stride;  // From one row to the next.
  bool is_transposed = false;

  Matrix transposed() const { return {data, columns, rows, stride, !is_transposed}; }
};

// result = factor * a @ b + kept * result, where the rows of `result` are `stride` apart.
void multiply(Matrix a, Matrix b, float* result, int stride, float factor = 1, float kept = 0);

// Whether MLX's BLAS can be found, which `multiply` needs.
bool can_multiply();

}  // namespace pomona::mlx::cpu
