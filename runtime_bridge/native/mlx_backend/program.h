// A decoded MLX payload. docs/mlx.md describes the format.
#pragma once

#include "core/envelope.h"
#include "mlx_backend/frame.h"

namespace pomona::mlx {

struct Input {
  std::string name;
  size_t index;                    // A register, or for a scalar a symbol.
  std::optional<mx::Dtype> dtype;  // None for a scalar.
  size_t rank;
};

struct Weight {
  size_t index;
  mx::Dtype dtype;
  mx::Shape shape;
  size_t nbytes;
  std::vector<uint8_t> data;  // All of a small weight, or the one element that a weight repeats.
  std::string key;            // Or else its name in the named data store.
  uint32_t checksum;
  std::string state;  // The name of the state that this is the initial value of, if any.
};

struct Update {
  std::string state;
  size_t index;
};

struct Program {
  size_t arrays, symbols;
  std::string sidecar;
  std::optional<group::Requirements> requirements;  // If it has collectives.
  std::vector<Input> inputs;
  std::vector<Weight> weights;
  Block block;
  std::vector<size_t> outputs;
  std::vector<Update> updates;
};

// Throws pomona::Error for a payload that is damaged or too new.
Program decode(Bytes payload);

}  // namespace pomona::mlx
