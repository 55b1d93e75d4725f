// Times one thread's calls: their waits, or each step by itself.
#pragma once

#include "mlx_backend/frame.h"
#include "mlx_backend/recording.h"

namespace pomona::mlx::timeline {

struct Span {
  bool is_wait;           // For MLX to compute. Or else the host builds a step's part of the graph.
  uint32_t payload;       // The CRC-32 of the delegate's payload,
  int step;               // and a place among its steps. -1 is none, as for checks and for copying outputs.
  double start, seconds;  // Since `start()`.
  std::vector<recording::Operation> operations;  // Only while a recording runs.
};

// With `by_step`, each step is computed and waited for alone, which slows the call down.
void start(bool by_step);
std::vector<Span> stop();

// The rest is for the interpreter.
bool is_running();
bool is_by_step();
void run_by_step(const Block& block, Frame& frame, uint32_t payload);
void evaluate(Arrays wanted);
void note_submitted(std::vector<recording::Operation> operations);  // As a span of no time.

}  // namespace pomona::mlx::timeline
