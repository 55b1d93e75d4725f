// Matmuls through BLAS. Weights that are not float32 are widened a tile at a time, which stays in the cache.

#include <mlx/ops.h>

#include <algorithm>
#include <climits>
#include <cstring>

#include "mlx_backend/cpu/kernels.h"
#include "mlx_backend/cpu/launch.h"
#include "mlx_backend/cpu/rows.h"
#include "mlx_backend/ops/views.h"

namespace pomona::mlx::cpu {
namespace {

// A matmul of many rows needs a tall tile to be fast. One of a few is bound by how soon the tile is read again.
int tile_height(size_t rows) { return int(std::min<size_t>(16 * rows, 256)); }

// result = x @ weights.T + kept * result. `tile(first, count)` gives rows of the weights.
void multiply_tiles(const mx::array& x, auto tile, int height, float* result, size_t rows, int width, float kept) {
  Rows all(x);
  Matrix left = all.block(0, int(rows));
  for (int first = 0; first < width; first += height) {
    multiply(left, tile(first, std::min(height, width - first)).transposed(), result + first, width, 1, kept);
  }
}

// The inputs are x, the weights and perhaps a bias.
void linear(const Arrays& inputs, float* result, size_t rows, int width) {
  Rows weights(inputs[1]), biases(inputs.back());
  const float* bias = inputs.size() > 2 ? biases[0] : nullptr;
  for (size_t row = 0; bias && row < rows; ++row) std::copy_n(bias, width, result + row * width);
  auto tile = [&](int first, int count) { return weights.block(first, count); };
  int height = inputs[1].dtype() == mx::float32 ? width : tile_height(rows);
  multiply_tiles(inputs[0], tile, height, result, rows, width, bias != nullptr);
}

// The first number of a word is in its lowest bits.
template <unsigned kBits>
[[gnu::always_inline]] inline void unpack_32(const uint32_t* words, float scale, float bias, float* result) {
  using Integers = int32_t __attribute__((vector_size(32)));
  using Floats = float __attribute__((vector_size(32)));
  if constexpr (kBits == 8) {
    for (int i = 0; i < 32; ++i) result[i] = reinterpret_cast<const uint8_t*>(words)[i] * scale + bias;
  } else {
    constexpr Integers kShifts = {0, kBits, 2 * kBits, 3 * kBits, 4 * kBits, 5 * kBits, 6 * kBits, 7 * kBits};
    for (unsigned i = 0; i < 32; i += 8) {
      int32_t word = words[i * kBits / 32] >> i * kBits % 32;
      Floats values = __builtin_convertvector((word >> kShifts) & ((1 << kBits) - 1), Floats) * scale + bias;
      std::memcpy(result + i, &values, sizeof values);
    }
  }
}

// One row of `groups` groups, each a multiple of 32 long.
POMONA_VECTORIZED void unpack(const uint32_t* words, const float* scales, const float* biases, int groups, int group,
                              int bits, float* result) {
  for (int index = 0; index < groups; ++index) {
    for (int done = 0; done < group; done += 32, words += bits, result += 32) {
      if (bits == 2) unpack_32<2>(words, scales[index], biases[index], result);
      if (bits == 4) unpack_32<4>(words, scales[index], biases[index], result);
      if (bits == 8) unpack_32<8>(words, scales[index], biases[index], result);
    }
  }
}

bool has_matmul(mx::Stream stream, const mx::array& x) {
  return has_kernel(stream, x) && can_multiply() && x.size() / x.shape(-1) <= INT_MAX;
}

mx::array product(mx::Stream stream, const mx::array& x, const mx::array& y, const MaybeArray& bias) {
  auto mlx_matmul = [&](const mx::array& left) { return mlx::product(stream, left, y, bias); };
  if (!has_matmul(stream, x) || y.dtype() != x.dtype()) return mlx_matmul(x);
  bool is_layer =
      y.ndim() == 2 && y.size() && y.shape(0) == x.shape(-1) && y.is_available() && y.flags().col_contiguous;
  if (is_layer && bias && !is_vector(*bias, x.dtype(), y.shape(1))) {
    return mx::add(product(stream, x, y, std::nullopt), *bias, stream);
  }
  if (!is_layer) {
    return mx::astype(mlx_matmul(mx::astype(x, mx::float32, stream)), x.dtype(), stream);  // It widens the rest.
  }
  Arrays inputs = {x, transpose(stream, y, {1, 0})};
  if (bias) inputs.push_back(*bias);
  mx::Shape shape = x.shape();
  shape.back() = y.shape(1);
  return launch(stream, std::move(inputs), linear, std::move(shape));
}

}  // namespace

mx::array matmul(mx::Stream stream, mx::array x, mx::array y) { return product(stream, x, y, std::nullopt); }

mx::array addmm(mx::Stream stream, mx::array bias, mx::array x, mx::array y) { return product(stream, x, y, bias); }

MaybeArray quantized_matmul(mx::Stream stream, mx::array x, mx::array packed, mx::array scales, mx::array biases,
                            int group, int bits, const mx::array& general) {
  bool is_layer = packed.ndim() == 2 && packed.size() && packed.is_available() && packed.flags().row_contiguous;
  bool is_taken = (bits == 2 || bits == 4 || bits == 8) && group % 32 == 0 && general.dtype() == x.dtype();
  if (!has_matmul(stream, x) || !is_layer || !is_taken) return std::nullopt;
  auto kernel = [group, bits](const Arrays& inputs, float* result, size_t rows, int width) {
    const mx::array& packed = inputs[1];
    Rows scales(inputs[2]), biases(inputs[3]);
    Scratch scratch;
    int depth = inputs[0].shape(-1), groups = depth / group;
    auto tile = [&](int first, int count) {
      float* values = scratch(size_t(count) * depth);
      Matrix scale = scales.block(first, count), bias = biases.block(first, count);
      for (size_t row = 0; row < size_t(count); ++row) {
        unpack(packed.data<uint32_t>() + (first + row) * packed.shape(1), scale.data + row * scale.stride,
               bias.data + row * bias.stride, groups, group, bits, values + row * depth);
      }
      return Matrix{values, count, depth, depth};
    };
    multiply_tiles(inputs[0], tile, tile_height(rows), result, rows, width, 0);
  };
  return launch(stream, {x, packed, scales, biases}, kernel, general.shape());
}

}  // namespace pomona::mlx::cpu
