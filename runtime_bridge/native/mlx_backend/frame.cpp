#include "mlx_backend/frame.h"

#include <mlx/transforms.h>

#include <cstdlib>
#include <utility>

namespace pomona::mlx {

void Frame::settle(Arrays wanted) {
  auto pending = std::exchange(checks, {});
  for (const auto& check : pending) wanted.push_back(check.failed);
  mx::eval(std::move(wanted));
  for (auto& check : pending) {
    if (check.failed.item<bool>()) fail(*check.message);
  }
}

mx::Stream host_stream() {
  static const mx::Stream stream = mx::new_thread_unsafe_stream(mx::Device::cpu);
  return stream;
}

mx::Stream device_stream() {
  static const mx::Stream stream =
      mx::is_available(mx::Device::gpu) ? mx::new_thread_unsafe_stream(mx::Device::gpu) : host_stream();
  return stream;
}

bool works_like_metal(mx::Stream stream) {
  return stream.device == mx::Device::gpu || std::getenv("POMONA_MLX_LIKE_METAL");
}

}  // namespace pomona::mlx
