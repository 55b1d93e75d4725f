// A chain of elementwise steps as compiled kernels, for inputs of any size.
#pragma once

#include <functional>
#include <map>

#include "mlx_backend/streams.h"

namespace pomona::mlx {

// MLX's own cache of compiled functions will not do. It is keyed by address and belongs to one thread, so it can hand
// out the kernel of a deleted model. With shapes it grows with each new size, and without them it keeps the
// broadcasting of the first call. So MLX compiles, and the outcome is kept here, once for each way to broadcast.
class FusedChain {
 public:
  using Function = std::function<Arrays(const Arrays&)>;

  explicit FusedChain(Function steps) : steps_(std::move(steps)) {}

  Arrays operator()(const Arrays& inputs);

 private:
  // One primitive of the compiled graph. Its arrays are numbered in the order that they are made, the inputs first.
  struct Node {
    std::shared_ptr<mx::Primitive> primitive;  // None for a constant.
    std::vector<size_t> inputs;
    Arrays results;  // Examples, with labels for sizes.
  };
  struct Tape {
    std::vector<Node> nodes;
    std::vector<size_t> outputs;
  };

  Tape compile(const Arrays& examples) const;

  Function steps_;
  std::map<std::vector<int>, Tape> tapes_;  // By the labels of the inputs' sizes.
};

}  // namespace pomona::mlx
