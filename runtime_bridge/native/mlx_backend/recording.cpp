#include "mlx_backend/recording.h"

#include <mlx/primitives.h>
#include <mlx/utils.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <sstream>
#include <unordered_map>
#include <unordered_set>
#include <utility>

namespace pomona::mlx::recording {
namespace {

struct Kernel {
  const char* name;
  mx::array result;  // Held, so that no other array gets its id.
  Arrays inputs;
};

struct Recorder {
  std::atomic<bool> is_running = false;
  std::mutex lock;
  Record record;
  std::unordered_map<uintptr_t, Kernel> kernels;  // By the id of the result, until that is read.
  std::unordered_set<uintptr_t> newest;           // Of what the device has been given and is not known to have ended.
};

Recorder& recorder() {
  static auto* one = new Recorder;  // Never destroyed: its arrays would outlive MLX's allocator.
  return *one;
}

std::string dtype_name(const mx::array& x) { return (std::ostringstream() << x.dtype()).str(); }

// Appends what it takes to compute `pending`, other than the arrays in `seen`. Returns whether that needs the newest.
bool read(Arrays pending, std::unordered_set<uintptr_t> seen, std::vector<Operation>& operations) {
  bool needs_newest = false;
  while (!pending.empty()) {
    mx::array x = std::move(pending.back());
    pending.pop_back();
    needs_newest |= x.status() != mx::array::Status::unscheduled && recorder().newest.contains(x.id());
    if (x.status() != mx::array::Status::unscheduled || !x.has_primitive() || !seen.insert(x.id()).second) continue;
    for (const auto& sibling : x.siblings()) seen.insert(sibling.id());
    auto kernel = recorder().kernels.extract(x.id());
    Operation operation{kernel ? kernel.mapped().name : x.primitive().name(),
                        {},
                        dtype_name(x),
                        works_like_metal(x.primitive().stream())};
    for (const auto& input : kernel ? kernel.mapped().inputs : x.inputs()) {
      operation.inputs.push_back(dtype_name(input));
      pending.push_back(input);
    }
    operations.push_back(std::move(operation));
  }
  return needs_newest;
}

void update(auto change) {
  if (!is_running()) return;
  std::lock_guard guard(recorder().lock);
  change(recorder().record);
}

}  // namespace

void start() { recorder().is_running = true; }

Record take() {
  std::lock_guard guard(recorder().lock);
  recorder().kernels.clear();
  recorder().newest.clear();
  return std::exchange(recorder().record, {});
}

void stop() {
  recorder().is_running = false;
  take();
}

bool is_running() { return recorder().is_running; }

std::vector<Operation> note_evaluation(const Arrays& wanted, bool is_awaited) {
  std::vector<Operation> operations;
  update([&](Record& record) {
    bool needs_newest = read(wanted, {}, operations);
    bool uses_device = std::ranges::any_of(operations, &Operation::on_device);
    bool drains = is_awaited && (uses_device || needs_newest);
    record.drains += drains;
    if (drains || uses_device) recorder().newest.clear();
    for (const auto& x : wanted) {
      if (!is_awaited && x.has_primitive() && works_like_metal(x.primitive().stream()))
        recorder().newest.insert(x.id());
    }
    if (!operations.empty()) record.evaluations.push_back({operations, mx::env::enable_tf32(), is_awaited});
  });
  return operations;
}

void note_trace() {
  update([](Record& record) { ++record.traces; });
}

void note_fused(const Arrays& results, const Arrays& inputs) {
  update([&](Record& record) {
    std::unordered_set<uintptr_t> given;
    for (const auto& input : inputs) given.insert(input.id());
    read(results, std::move(given), record.fused);
  });
}

mx::array as_one_kernel(const char* name, mx::array result, const Arrays& inputs) {
  update([&](Record&) { recorder().kernels.insert_or_assign(result.id(), Kernel{name, result, inputs}); });
  return result;
}

}  // namespace pomona::mlx::recording
