// How much memory MLX keeps wired, and how much it keeps for later. The caller holds the backend's lock.
#pragma once

#include <cstddef>

namespace pomona::mlx {

// While this lives, MLX may wire that many more bytes. macOS would otherwise page the weights out between calls.
class Wired {
 public:
  explicit Wired(size_t bytes);
  Wired(const Wired&) = delete;
  ~Wired();

 private:
  size_t bytes_;
};

// MLX keeps each freed buffer for another of its size, so calls of ever new sizes would fill the machine.
void trim_cache();
// Gives back all that MLX keeps for reuse.
void clear_cache();

}  // namespace pomona::mlx
