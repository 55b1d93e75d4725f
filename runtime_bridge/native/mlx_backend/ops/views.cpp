#include "mlx_backend/ops/views.h"

#include <mlx/ops.h>
#include <mlx/primitives.h>

#include <algorithm>
#include <string_view>

#include "mlx_backend/ops/immediate.h"

namespace pomona::mlx {
namespace {

bool is_pending_reshape(const mx::array& x) {
  if (x.status() != mx::array::Status::unscheduled || !x.has_primitive()) return false;
  std::string_view name = x.primitive().name();
  return name == "Reshape" || name == "Squeeze" || name == "Unflatten";
}

}  // namespace

mx::array reshape(mx::Stream stream, mx::array x, mx::Shape shape) {
  bool skips = x.shape() != shape && is_pending_reshape(x);
  return mx::reshape(skips ? x.inputs()[0] : x, std::move(shape), stream);
}

mx::array transpose(mx::Stream stream, mx::array x, std::vector<int> axes) {
  mx::array result = mx::transpose(x, axes, stream);
  complete_if_trivial(result);  // As for the weight of each linear layer.
  if (result.is_available()) return result;
  // With one token, most transposes move only axes of length 1, and so can join the reshapes around them.
  std::erase_if(axes, [&](int axis) { return x.shape(axis) == 1; });
  bool keeps_order = std::ranges::is_sorted(axes) && (axes.empty() || axes.front() >= 0);
  return keeps_order ? reshape(stream, x, result.shape()) : result;
}

// By itself MLX folds a batch into the rows through two views that join no others, and with a residual not at all.
mx::array product(mx::Stream stream, mx::array x, mx::array y, std::optional<mx::array> bias) {
  auto multiply = [&] { return bias ? mx::addmm(*bias, x, y, 1, 1, stream) : mx::matmul(x, y, stream); };
  if (x.ndim() <= 2 || y.ndim() != 2 || !x.size()) return multiply();
  mx::Shape shape = x.shape();
  if (x.size() == size_t(x.shape(-2)) * x.shape(-1)) {  // A batch of one, which costs a weight nothing to match.
    std::ranges::copy(y.shape(), shape.end() - 2);
    y = mx::broadcast_to(y, shape, stream);
    return multiply();
  }
  shape.back() = y.shape(1);
  if (bias && bias->ndim() > 1) {
    if (bias->shape() != shape) return multiply();
    bias = reshape(stream, *bias, {-1, shape.back()});
  }
  x = reshape(stream, x, {-1, x.shape(-1)});
  return reshape(stream, multiply(), shape);
}

}  // namespace pomona::mlx
