#include "mlx_backend/cpu/rows.h"

#include <bit>
#include <climits>

namespace pomona::mlx::cpu {
namespace {

template <typename T>
[[gnu::always_inline]] inline void gather(const T* first, int64_t step, int count, float* result, auto widen) {
  if (step == 1) {  // The same loop, in the form that is vectorized.
    for (int i = 0; i < count; ++i) result[i] = widen(first[i]);
  } else {
    for (int i = 0; i < count; ++i) result[i] = widen(first[i * step]);
  }
}

// MLX's own conversions of half precision are not vectorized.
POMONA_VECTORIZED void from_bfloat16(const uint16_t* first, int64_t step, int count, float* result) {
  gather(first, step, count, result, [](uint32_t bits) { return std::bit_cast<float>(bits << 16); });
}

POMONA_VECTORIZED void from_float16(const uint16_t* first, int64_t step, int count, float* result) {
  gather(first, step, count, result, [](int32_t bits) {
    constexpr int32_t kLeastNormal = 0x400, kInfinity = 0x7c00, kBiasGap = (127 - 15) << 23;
    int32_t size = bits & 0x7fff, normal = (size << 13) + (size >= kInfinity ? 2 * kBiasGap : kBiasGap);
    int32_t wide = size < kLeastNormal ? std::bit_cast<int32_t>(size * 0x1p-24f) : normal;
    return std::bit_cast<float>(wide | (bits >> 15 << 31));
  });
}

}  // namespace

int64_t Rows::place(size_t row) const {
  if (array_.flags().row_contiguous) return row * width_;
  int64_t offset = 0;  // MLX's elem_to_loc counts in 32 bits, which a broadcast mask can exceed.
  for (int axis = array_.ndim() - 2; axis >= 0; row /= array_.shape(axis--)) {
    offset += int64_t(row % array_.shape(axis)) * array_.strides(axis);
  }
  return offset;
}

void Rows::convert(size_t row, float* result) const {
  int64_t first = place(row), step = array_.strides().back();
  auto cast = [](auto value) { return float(value); };
  // clang-format off
  switch (array_.dtype()) {
    case mx::bfloat16: return from_bfloat16(array_.data<uint16_t>() + first, step, width_, result);
    case mx::float16: return from_float16(array_.data<uint16_t>() + first, step, width_, result);
    case mx::int32: return gather(array_.data<int32_t>() + first, step, width_, result, cast);
    case mx::bool_: return gather(array_.data<uint8_t>() + first, step, width_, result, cast);
    default: return gather(array_.data<float>() + first, step, width_, result, cast);
  }
  // clang-format on
}

Matrix Rows::block(size_t first, int count) {
  if (array_.dtype() == mx::float32 && array_.strides().back() == 1) {
    const float* start = array_.data<float>() + place(first);
    if (count == 1 || array_.flags().row_contiguous) return {start, count, width_, width_};
    int64_t height = array_.shape(-2), stride = array_.strides(-2);
    bool is_in_one_matrix = int64_t(first % height) + count <= height;
    if (is_in_one_matrix && stride >= width_ && stride <= INT_MAX) return {start, count, width_, int(stride)};
  }
  float* copy = copy_(size_t(count) * width_);
  for (int row = 0; row < count; ++row) convert(first + row, copy + size_t(row) * width_);
  return {copy, count, width_, width_};
}

}  // namespace pomona::mlx::cpu
