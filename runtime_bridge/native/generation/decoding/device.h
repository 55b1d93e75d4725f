// What the engine asks of a backend beyond running a method: pipelining, and talking to the other ranks.
#pragma once

#include <memory>

#include "core/model.h"
#include "generation/decoding/sampling.h"

namespace pomona::generation {

// A forward pass that the device has been given, along with the sampling of its token.
class QueuedPass {
 public:
  virtual ~QueuedPass() = default;

  // Waits for it. It is -1 if the logits are not finite. After a failure the model has to be reset.
  virtual Token token() = 0;
};

// How the device samples one token.
struct Draw {
  Sampling sampling;
  TokenSpan seen;  // The tokens that the repetition penalty is for.
  Noise noise;
};

class Device {
 public:
  virtual ~Device() = default;

  virtual bool can_queue(const Model& model, const std::string& method) const = 0;

  // Returns once the work is queued. The token of an `earlier` pass replaces the first input, and counts as seen.
  virtual std::unique_ptr<QueuedPass> queue(Model& model, const std::string& method, std::vector<Value> inputs,
                                            const QueuedPass* earlier, const Draw& draw) const = 0;

  // Every rank's `values`, one after another. All ranks call it, each with as many.
  virtual std::vector<int64_t> gather(const std::vector<int64_t>& values) const = 0;
};

// Set when the MLX backend is registered. An app that does not link MLX has none.
inline const Device* device = nullptr;

}  // namespace pomona::generation
