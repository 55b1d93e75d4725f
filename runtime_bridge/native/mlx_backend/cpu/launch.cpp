#include "mlx_backend/cpu/launch.h"

#include <mlx/backend/cpu/encoder.h>
#include <mlx/ops.h>
#include <mlx/primitives.h>

#include <memory>

namespace pomona::mlx::cpu {
namespace {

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

}  // namespace

bool has_kernel(mx::Stream stream, const mx::array& x) {
  bool is_taken = x.dtype() == mx::float32 || x.dtype() == mx::float16 || x.dtype() == mx::bfloat16;
  return is_taken && x.ndim() && x.size() && !works_like_metal(stream);
}

bool is_vector(const mx::array& x, mx::Dtype dtype, int length) {
  return x.dtype() == dtype && x.ndim() == 1 && x.shape(0) == length;
}

mx::array launch(mx::Stream stream, Arrays inputs, Kernel kernel, mx::Shape shape) {
  mx::Dtype dtype = inputs[0].dtype();
  if (shape.empty()) shape = inputs[0].shape();
  mx::array result(shape, mx::float32, std::make_shared<RowKernel>(stream, std::move(kernel)), std::move(inputs));
  return mx::astype(std::move(result), dtype, stream);
}

}  // namespace pomona::mlx::cpu
