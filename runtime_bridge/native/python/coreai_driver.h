// The driver that reaches Core AI through Apple's Python bindings, by way of pomona.runtime_bridge.coreai.driver.
#pragma once

#include "c/driver.h"

namespace pomona::python {

extern const PomonaDriver kDriver;

}  // namespace pomona::python
