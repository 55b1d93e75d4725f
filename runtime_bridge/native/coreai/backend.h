// The ExecuTorch backend PomonaCoreAI. It has no Python in it, so an app can link it.
#pragma once

#include <executorch/runtime/core/error.h>

#include "c/driver.h"

namespace pomona::coreai {

// Registers the backend with ExecuTorch, to reach Core AI through `driver`. Later calls do nothing.
executorch::runtime::Error register_backend(const PomonaDriver& driver);

// Whether this process is a fork of one that had used Core AI. Nothing that a driver holds may then be touched.
bool is_inherited();

}  // namespace pomona::coreai
