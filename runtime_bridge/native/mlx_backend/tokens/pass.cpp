#include "mlx_backend/tokens/pass.h"

#include <mlx/ops.h>

#include <cmath>
#include <memory>
#include <utility>

#include "mlx_backend/backend.h"
#include "mlx_backend/weights.h"

namespace pomona::mlx {
namespace {

thread_local Pass* queueing = nullptr;

class Device final : public generation::Device {
 public:
  bool can_queue(const Model& model, const std::string& method) const override { return Pass::serves(model, method); }

  std::unique_ptr<generation::QueuedPass> queue(Model& model, const std::string& method, std::vector<Value> inputs,
                                                const generation::QueuedPass* earlier,
                                                const generation::Draw& draw) const override {
    return std::make_unique<Pass>(model, method, std::move(inputs), static_cast<const Pass*>(earlier), draw);
  }

  std::vector<int64_t> gather(const std::vector<int64_t>& values) const override { return gather_from_ranks(values); }
};

}  // namespace

const generation::Device& generation_device() {
  static const Device device;
  return device;
}

bool Pass::serves(const Model& model, const std::string& method) {
  const Signature* signature = model.signature(method);
  if (!signature || signature->outputs.size() != 1 || signature->outputs[0].dtype == "float64") return false;
  return model.is_one_delegate(method, kBackendName) && works_like_metal(device_stream());
}

Pass::Pass(Model& model, const std::string& method, std::vector<Value> inputs, const Pass* earlier,
           const generation::Draw& draw)
    : first_input_(model.signature(method)->inputs.at(0).name),
      earlier_(earlier ? earlier->chosen_ : std::nullopt),
      seen_(draw.seen.begin(), {draw.sampling.repetition_penalty == 1 ? 0 : int(draw.seen.size())}, mx::int64),
      sampling_(draw.sampling),
      noise_(draw.noise) {
  std::unique_ptr<Pass, void (*)(Pass*)> scope(queueing = this, [](Pass*) { queueing = nullptr; });
  model.run(method, std::move(inputs));
  if (earlier_) fail("The method ", method, " does not read its input '", first_input_, "'.");
}

int64_t Pass::token() {
  fork_guard_.require("this answer");
  Arrays wanted{chosen_->token, *largest_};
  for (const auto& fault : faults_) wanted.push_back(fault.failed);
  evaluate(std::move(wanted));
  collectives_.require_success();
  for (auto& fault : faults_) {
    if (fault.failed.item<bool>()) fail(fault.message);
  }
  return std::isfinite(largest_->item<float>()) ? chosen_->token.item<int64_t>() : -1;
}

Pass* Pass::take() { return std::exchange(queueing, nullptr); }

mx::array Pass::input(Frame& frame, const std::string& name, const mx::array& borrowed) {
  if (!earlier_ || name != first_input_) return copied(borrowed.data<uint8_t>(), borrowed.shape(), borrowed.dtype());
  frame.chosen = std::exchange(earlier_, std::nullopt);
  return frame.chosen->token;
}

void Pass::queue(Frame& frame, const mx::array& logits, Arrays state) {
  mx::Stream s = device_stream();
  mx::array row = mx::reshape(logits, {logits.shape(-1)}, s);
  mx::array seen = frame.chosen ? mx::concatenate({seen_, mx::flatten(frame.chosen->token, s)}, s) : seen_;
  chosen_ =
      Chosen{mx::reshape(mx::astype(sample(s, row, seen, sampling_, noise_), mx::int64, s), {1, 1}, s), row.shape(0)};
  if (collectives_ = frame.collectives; collectives_.last()) {  // Every rank goes on with the choice of rank 0.
    chosen_->token = mx::take(collectives_.all_gather(chosen_->token), 0, 0, s);
  }
  largest_ = mx::astype(mx::max(row, s), mx::float32, s);
  state.insert(state.begin(), {chosen_->token, *largest_});
  for (const auto& check : frame.checks) {
    faults_.push_back({check.failed, *check.message});
    state.push_back(check.failed);
  }
  submit(std::move(state));
}

}  // namespace pomona::mlx
