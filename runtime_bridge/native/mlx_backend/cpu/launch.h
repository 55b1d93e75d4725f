// Puts a function on floats into MLX's graph.
#pragma once

#include "mlx_backend/frame.h"

namespace pomona::mlx::cpu {

// Fills a dense result, which is `rows` by `width`.
using Kernel = std::function<void(const Arrays& inputs, float* result, size_t rows, int width)>;

// Whether `x` has rows of float32 or half precision, and `stream` is one that our kernels serve.
bool has_kernel(mx::Stream stream, const mx::array& x);

bool is_vector(const mx::array& x, mx::Dtype dtype, int length);

// The result has the dtype of the first input, and by default its shape.
mx::array launch(mx::Stream stream, Arrays inputs, Kernel kernel, mx::Shape shape = {});

}  // namespace pomona::mlx::cpu
