#include "mlx_backend/ops/views.h"

#include <mlx/ops.h>
#include <mlx/primitives.h>

#include <algorithm>
#include <typeindex>

namespace pomona::mlx {
namespace {

std::type_index kind_of(const mx::array& x) {
  const mx::Primitive& primitive = x.primitive();
  return typeid(primitive);
}

bool is_pending_reshape(const mx::array& x) {
  static const auto kReshape =
      kind_of(mx::reshape(mx::array(0), {1}, host_stream()));  // MLX does not export the class.
  return x.status() == mx::array::Status::unscheduled && x.has_primitive() && kind_of(x) == kReshape;
}

// Each linear layer transposes its weight in every call. That view needs no evaluation.
mx::array transposed_at_once(const mx::array& x) {
  mx::array view({x.shape(1), x.shape(0)}, x.dtype(), nullptr, {});
  mx::array::Flags flags = {x.flags().contiguous, x.flags().col_contiguous, x.flags().row_contiguous};
  view.copy_shared_buffer(x, {x.strides()[1], x.strides()[0]}, flags, x.data_size());
  view.set_status(mx::array::Status::available);
  return view;
}

}  // namespace

mx::array reshape(mx::Stream stream, mx::array x, mx::Shape shape) {
  bool skips = x.shape() != shape && is_pending_reshape(x);
  return mx::reshape(skips ? x.inputs()[0] : x, std::move(shape), stream);
}

mx::array transpose(mx::Stream stream, mx::array x, std::vector<int> axes) {
  if (axes == std::vector{1, 0} && x.ndim() == 2 && x.is_available()) return transposed_at_once(x);
  mx::array result = mx::transpose(x, axes, stream);
  // With one token, most transposes move only axes of length 1, and so can join the reshapes around them.
  std::erase_if(axes, [&](int axis) { return x.shape(axis) == 1; });
  bool keeps_order = std::ranges::is_sorted(axes) && (axes.empty() || axes.front() >= 0);
  return keeps_order ? reshape(stream, x, result.shape()) : result;
}

}  // namespace pomona::mlx
