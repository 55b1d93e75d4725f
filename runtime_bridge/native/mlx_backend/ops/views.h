// Reshapes and transposes that add as few nodes as they can to MLX's graph. Each node costs the host time.
#pragma once

#include "mlx_backend/frame.h"

namespace pomona::mlx {

mx::array reshape(mx::Stream stream, mx::array x, mx::Shape shape);
mx::array transpose(mx::Stream stream, mx::array x, std::vector<int> axes);
// x @ y + bias, with the fewest such views.
mx::array product(mx::Stream stream, mx::array x, mx::array y, std::optional<mx::array> bias);

}  // namespace pomona::mlx
