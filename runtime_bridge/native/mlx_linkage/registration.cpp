// In the Swift package, to link the product PomonaMLX is to register its backend, as with ExecuTorch's own.

#include "mlx_backend/backend.h"

[[maybe_unused]] static const auto registered = pomona::mlx::register_backend();
