// One loaded partition: its program, weights and state.
#pragma once

#include "mlx_backend/weights.h"

namespace pomona::mlx {

// The caller holds the backend's lock, from construction to destruction.
class Delegate {
 public:
  Delegate(Bytes payload, const et::NamedDataMap* store);

  // `arguments` are the inputs, then the outputs.
  void execute(et::Span<et::EValue*> arguments);

 private:
  // A buffer that is missing here still has its initial value.
  struct State {
    std::map<std::string, std::optional<mx::array>> buffers;
    uint64_t resets = 0;
    bool lost = false;  // A call failed while it was writing in place.
  };

  Frame begin(et::Span<et::EValue*> arguments, Arrays& inputs);
  void finish(Frame& frame, const Arrays& outputs, const Arrays& inputs);

  Program program_;
  std::vector<std::shared_ptr<mx::array>> weights_;
  std::shared_ptr<State> state_;
  std::vector<std::optional<mx::array>*> reads_, writes_;  // Into `state_`: for each weight, and for each update.
  // Only evaluation tells whether an output is dense. Most are, and a step to make sure costs a small model a
  // quarter of its time, so an output gets that step once it has needed it.
  std::vector<bool> was_strided_;
};

}  // namespace pomona::mlx
