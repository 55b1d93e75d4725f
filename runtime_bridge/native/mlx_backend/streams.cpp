#include "mlx_backend/streams.h"

#include <mlx/memory.h>
#include <mlx/transforms.h>

#include <cstdlib>
#include <string_view>

#include "mlx_backend/recording.h"
#include "mlx_backend/timeline.h"

namespace pomona::mlx {
namespace {

bool is_switched_on(const char* variable) {
  const char* value = std::getenv(variable);
  return value && *value && value != std::string_view("0");
}

mx::Stream stand_in_for_gpu() {
  mx::set_cache_limit(mx::get_memory_limit());  // As on Metal. By itself, the CPU build keeps 32 MB of freed buffers.
  return mx::new_thread_unsafe_stream(mx::Device::cpu);
}

}  // namespace

mx::Stream host_stream() {
  static const mx::Stream stream = mx::new_thread_unsafe_stream(mx::Device::cpu);
  return stream;
}

mx::Stream device_stream() {
  static const bool has_gpu = mx::is_available(mx::Device::gpu);
  if (!has_gpu && !is_switched_on("POMONA_MLX_LIKE_METAL")) return host_stream();
  static const mx::Stream stream = has_gpu ? mx::new_thread_unsafe_stream(mx::Device::gpu) : stand_in_for_gpu();
  return stream;
}

mx::config::ScopedUpdate whole_float32() {
  constexpr const char* kSetting = "MLX_ENABLE_TF32";
  // Not config::get, which remembers the first default that it is given, and would change the caller's own MLX code.
  return mx::config::scoped_update({{kSetting, is_switched_on(kSetting)}});
}

void evaluate(Arrays arrays) {
  if (timeline::is_running()) return timeline::evaluate(std::move(arrays));
  recording::note_evaluation(arrays, true);
  mx::eval(std::move(arrays));
}

void submit(Arrays arrays) {
  if (timeline::is_by_step()) return;
  auto operations = recording::note_evaluation(arrays, false);
  if (timeline::is_running() && !operations.empty()) timeline::note_submitted(std::move(operations));
  mx::async_eval(std::move(arrays));
}

}  // namespace pomona::mlx
