#include "mlx_backend/timeline.h"

#include <mlx/transforms.h>

#include <chrono>
#include <map>
#include <memory>
#include <unordered_map>
#include <unordered_set>
#include <utility>

namespace pomona::mlx::timeline {
namespace {

using Clock = std::chrono::steady_clock;

// A step's result waits until the call needs it. Computed any sooner, a write to the state would copy it.
struct StepResult {
  mx::array value;
  int step;
};

struct Timeline {
  bool by_step = false;
  Clock::time_point origin = Clock::now();
  std::vector<Span> spans;
  std::unordered_map<uintptr_t, StepResult> made;  // By the array's id.
  uint32_t payload = 0;
  int step = -1;     // The one that is being built,
  double since = 0;  // and for how long it has not waited.

  double now() const { return std::chrono::duration<double>(Clock::now() - origin).count(); }

  void end_building() {
    if (step >= 0) spans.push_back({false, payload, step, since, now() - since, {}});
  }

  void wait_for(Arrays arrays, int owner) {
    auto operations = recording::note_evaluation(arrays, true);
    double begun = now();
    mx::eval(std::move(arrays));
    spans.push_back({true, payload, owner, begun, now() - begun, std::move(operations)});
  }

  // What `pending` needs of the steps' results, by step.
  std::map<int, Arrays> take_needed(Arrays pending) {
    std::map<int, Arrays> needed;
    std::unordered_set<uintptr_t> seen;
    while (!pending.empty()) {
      mx::array x = std::move(pending.back());
      pending.pop_back();
      if (x.status() != mx::array::Status::unscheduled || !seen.insert(x.id()).second) continue;
      if (auto found = made.extract(x.id())) needed[found.mapped().step].push_back(x);
      pending.insert(pending.end(), x.inputs().begin(), x.inputs().end());
    }
    return needed;
  }
};

thread_local std::unique_ptr<Timeline> active;

}  // namespace

void start(bool by_step) {
  active = std::make_unique<Timeline>();
  active->by_step = by_step;
}

std::vector<Span> stop() { return active ? std::move(std::exchange(active, nullptr)->spans) : std::vector<Span>(); }

bool is_running() { return bool(active); }

bool is_by_step() { return active && active->by_step; }

void run_by_step(const Block& block, Frame& frame, uint32_t payload) {
  Timeline& line = *active;
  line.made.clear();
  line.payload = payload;
  line.step = 0;
  for (const auto& entry : block.entries) {
    line.since = line.now();
    entry.step(frame);
    for (size_t index : entry.last_uses) frame.arrays[index].reset();
    line.end_building();
    for (const auto& x : frame.arrays) {
      if (x && x->status() == mx::array::Status::unscheduled) line.made.try_emplace(x->id(), StepResult{*x, line.step});
    }
    ++line.step;
  }
  line.step = -1;
}

void note_submitted(std::vector<recording::Operation> operations) {
  active->spans.push_back({false, active->payload, -1, active->now(), 0, std::move(operations)});
}

void evaluate(Arrays wanted) {
  Timeline& line = *active;
  line.end_building();  // A loop, or a step that reads a value, waits in the middle.
  for (auto& [step, results] : line.take_needed(line.by_step ? wanted : Arrays())) {
    line.wait_for(std::move(results), step);
  }
  line.wait_for(std::move(wanted), line.step);
  line.since = line.now();
}

}  // namespace pomona::mlx::timeline
