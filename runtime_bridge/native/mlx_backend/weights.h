// Loads a program's weights from its payload, the .pte or a .ptd sidecar.
#pragma once

#include <memory>

#include "core/data_file.h"
#include "core/session.h"
#include "mlx_backend/program.h"

namespace pomona::mlx {

// One array for each of `program.weights`. Methods and models that hold equal weights share them in memory.
std::vector<std::shared_ptr<mx::array>> load_weights(const Program& program, const et::NamedDataMap* store,
                                                     const std::filesystem::path& sidecar_dir);

// An array whose memory is still to be written.
mx::array allocated(mx::Shape shape, mx::Dtype dtype);

// `state`, with zeros added to reach `size` on that axis. A KV cache starts short, and grows as it is written.
mx::array grow(mx::Stream stream, mx::array state, int axis, int size);

// An array with its own copy of `data`.
mx::array copied(const void* data, mx::Shape shape, mx::Dtype dtype);

}  // namespace pomona::mlx
