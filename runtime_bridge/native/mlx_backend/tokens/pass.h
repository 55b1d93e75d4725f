// One pass of a language model whose logits stay on the device, so that the next can be queued before it has ended.
#pragma once

#include "generation/decoding/device.h"
#include "mlx_backend/frame.h"
#include "mlx_backend/tokens/sampling.h"

namespace pomona::mlx {

// Only `token` tells whether the pass failed, and its state has been written by then. So reset a model whose pass does.
class Pass final : public generation::QueuedPass {
 public:
  // Whether the method is one MLX delegate and nothing else, on a device that works beside the host.
  static bool serves(const Model& model, const std::string& method);

  // Returns once the work is queued.
  Pass(Model& model, const std::string& method, std::vector<Value> inputs, const Pass* earlier,
       const generation::Draw& draw);

  int64_t token() override;

  // The rest is for the delegate. This gives it the pass that the thread is queueing, if any, once.
  static Pass* take();
  // The array that a call reads for an input, which the device may need after the caller's memory has gone.
  mx::array input(Frame& frame, const std::string& name, const mx::array& borrowed);
  // In place of `Frame::settle`.
  void queue(Frame& frame, const mx::array& logits, Arrays state);

 private:
  struct Fault {
    mx::array failed;
    std::string message;
  };

  ForkGuard fork_guard_;
  std::string first_input_;
  std::optional<Chosen> earlier_, chosen_;
  mx::array seen_;
  Sampling sampling_;
  Noise noise_;
  std::optional<mx::array> largest_;
  std::vector<Fault> faults_;
  group::Sequence collectives_;
};

// What the generation engine pipelines with.
const generation::Device& generation_device();

}  // namespace pomona::mlx
