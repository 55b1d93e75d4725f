#include "mlx_backend/frame.h"

#include <utility>

namespace pomona::mlx {

void Frame::settle(Arrays wanted) {
  auto pending = std::exchange(checks, {});
  for (const auto& check : pending) wanted.push_back(check.failed);
  if (submitted) wanted.push_back(*std::exchange(submitted, std::nullopt));
  evaluate(std::move(wanted));
  collectives.require_success();
  for (auto& check : pending) {
    if (check.failed.item<bool>()) fail(*check.message);
  }
}

}  // namespace pomona::mlx
