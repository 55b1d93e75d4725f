// Reads MLX's graph before it is evaluated, so that a machine with no GPU can tell what a GPU would be asked to do.
#pragma once

#include <string>

#include "mlx_backend/streams.h"

namespace pomona::mlx::recording {

struct Operation {
  std::string name;                 // MLX's name for the primitive.
  std::vector<std::string> inputs;  // Dtypes.
  std::string result;
  bool on_device;
};

struct Evaluation {
  std::vector<Operation> operations;
  bool allows_tf32;
  bool is_awaited;
};

struct Record {
  std::vector<Evaluation> evaluations;
  std::vector<Operation> fused;  // What went into compiled kernels.
  size_t traces = 0;             // How often MLX's compiler ran.
  size_t drains = 0;             // How often the host waited for all that the device had been given.
};

// Records the calls of every thread. `take` returns what has come since the last time.
void start();
Record take();
void stop();

// The rest is for the interpreter, and does nothing unless a recording runs.
bool is_running();
std::vector<Operation> note_evaluation(const Arrays& wanted, bool is_awaited);  // Returns what it noted.
void note_trace();
void note_fused(const Arrays& results, const Arrays& inputs);
// Metal makes `result` from `inputs` in the kernel `name`, where a CPU takes several steps. Returns `result`.
mx::array as_one_kernel(const char* name, mx::array result, const Arrays& inputs);

}  // namespace pomona::mlx::recording
