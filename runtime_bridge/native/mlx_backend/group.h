// This process's part in MLX's distributed group. MLX does the talking. This bounds each wait, and keeps ranks in step.
#pragma once

#include <optional>

#include "core/session.h"
#include "mlx_backend/streams.h"

namespace pomona::mlx::group {

// All of these need the backend's lock.

// Joins the group that MLX's environment describes, once for the process. It must have `size` ranks, or for 0 several.
RankInfo join(int size);
// Of a process that has joined.
RankInfo place();

// Waits for the collectives that are under way. After a failure the engine's stream may never run again.
bool is_lost();

// What a payload with collectives asks of the group.
struct Requirements {
  int size;                 // 0 for any.
  std::optional<int> rank;  // The only one that may run it.
  uint32_t fingerprint;     // Equal for files that belong together.
  bool same_inputs;         // Whether all ranks have to be given the same values, as the shards of one model do.
};

// Joins, and fails on every rank unless each one's requirements are met.
RankInfo meet(const Requirements& requirements);

// Every rank's `values`, one after another.
std::vector<int64_t> gather(const std::vector<int64_t>& values);

// The collectives of one call. MLX orders work by its graph, which may differ between ranks, so each follows the last.
class Sequence {
 public:
  // `call` tells it from other calls, and is the same on every rank.
  explicit Sequence(uint32_t call = 0) : stamp_(call) {}

  mx::array all_gather(const mx::array& x);  // With a new first axis for the ranks.
  mx::array all_sum(const mx::array& x);

  // The call has to evaluate it, whether or not a result needs it, because the other ranks wait.
  const std::optional<mx::array>& last() const { return last_; }
  // After an evaluation: fails if the group has.
  void require_success() const;

 private:
  mx::array exchange(const mx::array& x, bool sums);

  uint32_t stamp_;  // Of all that has been exchanged. Ranks that are in step have the same.
  std::optional<mx::array> last_;
};

}  // namespace pomona::mlx::group
