#include "mlx_backend/memory.h"

#include <mlx/memory.h>

#include <algorithm>

#include "mlx_backend/group.h"
#include "mlx_backend/streams.h"

namespace pomona::mlx {
namespace {

size_t wanted = 0, granted = 0;

void update_limit() {
  if (!mx::is_available(mx::Device::gpu)) return;
  size_t most = std::get<size_t>(mx::device_info(mx::Device::gpu).at("max_recommended_working_set_size"));
  size_t limit = std::min(wanted, most), found = mx::set_wired_limit(limit);
  if (found != granted && found > limit) mx::set_wired_limit(found);  // The program has a higher one of its own.
  granted = limit;
}

}  // namespace

Wired::Wired(size_t bytes) : bytes_(bytes) {
  wanted += bytes_;
  update_limit();
}

Wired::~Wired() {
  wanted -= bytes_;
  update_limit();
}

// One call frees less than was ever in use at once, so calls of one size keep all their buffers.
void trim_cache() {
  constexpr size_t kAlwaysKept = size_t(256) << 20;
  if (mx::get_cache_memory() > std::max(kAlwaysKept, mx::get_peak_memory())) clear_cache();
}

// MLX may first wait for every stream.
void clear_cache() {
  if (!group::is_lost()) mx::clear_cache();
}

}  // namespace pomona::mlx
