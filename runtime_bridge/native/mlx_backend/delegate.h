// One loaded partition: its program, weights and state.
#pragma once

#include "mlx_backend/memory.h"
#include "mlx_backend/weights.h"

namespace pomona::mlx {

// The caller holds the backend's lock, from construction to destruction.
class Delegate {
 public:
  Delegate(Bytes payload, const et::NamedDataMap* store, Membership membership);

  // `arguments` are the inputs, then the outputs.
  void execute(et::Span<et::EValue*> arguments);

 private:
  Frame begin(et::Span<et::EValue*> arguments, Arrays& inputs);
  void run(Frame& frame, et::Span<et::EValue*> results, const Arrays& inputs);
  void begin_writing(Frame& frame);
  void finish(Frame& frame, const Arrays& outputs, const Arrays& inputs);

  Membership membership_;
  uint32_t checksum_;  // Of the payload, by which a profile tells the delegates apart.
  uint32_t calls_ = 0;
  Program program_;
  std::vector<std::shared_ptr<mx::array>> weights_;
  Wired wired_;
  std::vector<std::string> reads_, writes_;  // The session's names for each weight, if it is state, and each update.
  // Only evaluation tells whether an output is dense. Most are, and a step to make sure costs a small model a
  // quarter of its time, so an output gets that step once it has needed it.
  std::vector<bool> was_strided_;
};

}  // namespace pomona::mlx
