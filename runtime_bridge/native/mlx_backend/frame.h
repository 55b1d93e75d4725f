// The registers of one call, and the steps that work on them.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/error.h"
#include "mlx_backend/group.h"
#include "mlx_backend/scalars.h"
#include "mlx_backend/streams.h"

namespace pomona::mlx {

// A fault that only the computation can find: `failed` is read along with the outputs.
struct Check {
  mx::array failed;
  const std::string* message;
};

// A token that the device chooses, with the number that it is certain to stay below.
struct Chosen {
  mx::array token;
  int64_t vocabulary;
};

class Pass;

struct Frame {
  std::vector<std::optional<mx::array>> arrays;
  std::vector<Number> scalars;
  std::vector<Check> checks;
  Pass* pass = nullptr;          // Set for a call that is only queued.
  std::optional<Chosen> chosen;  // An input, which the host cannot read without a wait.
  bool is_traced = false;        // MLX compiles what is built, for other sizes too.
  group::Sequence collectives;
  std::function<void()> begin_writing;  // Has to be called before a new state is computed.
  std::optional<mx::array> submitted;   // The last that the device has begun.

  const mx::array& at(size_t index) const {
    if (!arrays[index]) fail("The MLX payload is damaged: it reads a value that was never computed.");
    return *arrays[index];
  }

  // Evaluates `wanted`, what was submitted and the pending checks in one go, and fails if a check does.
  void settle(Arrays wanted);
};

using Step = std::function<void(Frame&)>;

struct Block {
  struct Entry {
    Step step;
    std::vector<size_t> last_uses;  // Dropping these lets MLX free or reuse their buffers.
  };
  std::vector<Entry> entries;

  void run(Frame& frame) const {
    for (const auto& [step, last_uses] : entries) {
      step(frame);
      for (size_t index : last_uses) frame.arrays[index].reset();
    }
  }
};

}  // namespace pomona::mlx
