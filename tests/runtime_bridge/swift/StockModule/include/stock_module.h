// Runs a file through ExecuTorch's own Module, whose Swift wrapper exists only on Apple's systems.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Calls `forward` twice on a vector of two ids, and gives the three floats of its first output.
bool run_twice_in_module(const char* path, int64_t* ids, float* result);

#ifdef __cplusplus
}
#endif
