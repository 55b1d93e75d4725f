// What a file may run beside its delegates and ExecuTorch lacks: draws that follow a seed, and complex results.
#pragma once

#include <cstdint>

namespace pomona {

// From here on, the random numbers of every model follow from `value`. Without it they differ from run to run.
void seed(uint64_t value);

// The key of one draw. A host that has a generator of its own, as Python has torch's, puts that here.
extern uint64_t (*draw_key)();

// Gives ExecuTorch the kernels that backends/fallback/kernels.py declares. Only the first call does anything.
void register_kernels();

}  // namespace pomona
