#include "mlx_backend/group.h"

#include <mlx/backend/cpu/encoder.h>
#include <mlx/distributed/distributed_impl.h>
#include <mlx/ops.h>
#include <mlx/primitives.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <fstream>
#include <future>
#include <nlohmann/json.hpp>
#include <thread>

#include "core/envelope.h"
#include "core/error.h"
#include "mlx_backend/backend.h"
#include "mlx_backend/weights.h"

namespace pomona::mlx::group {
namespace {

using Seconds = std::chrono::duration<double>;
using Engine = mx::distributed::detail::GroupImpl;

constexpr const char* kTimeoutVariable = "POMONA_GROUP_TIMEOUT";
constexpr const char* kHowToStart = "Start it with mlx.launch, which sets MLX_RANK and MLX_HOSTFILE.";
constexpr double kDefaultTimeout = 60, kLongestTimeout = 1e6;
// Up to this many bytes from all other ranks, the time goes into round trips, and a gather takes half as many as a sum.
constexpr size_t kSmallBytes = 256 << 10;

Seconds timeout() {
  const char* given = std::getenv(kTimeoutVariable);
  if (!given || !*given) return Seconds(kDefaultTimeout);
  auto seconds = nlohmann::json::parse(given, nullptr, false);
  if (!seconds.is_number() || seconds <= 0) fail(kTimeoutVariable, " must be a number of seconds above 0.");
  return Seconds(std::min(seconds.get<double>(), kLongestTimeout));
}

// Never destroyed: the ring would wait for its threads, which never return once a rank is lost.
struct Link {
  mx::distributed::Group group;
  // Where a call's collectives wait. Beside a GPU that is not the host's stream, whose reads would queue behind them.
  mx::Stream waiting =
      works_like_metal(device_stream()) ? mx::new_thread_unsafe_stream(mx::Device::cpu) : host_stream();
  // The engine blocks the stream that it is given, perhaps for ever, so it gets one that nothing else needs.
  mx::Stream stream = mx::new_thread_unsafe_stream(mx::Device::cpu);
  std::string failure = {};
  std::atomic<bool> has_failed = false;

  // `start` queues work on the engine. `memory` lives for as long as that may be running.
  void await(Seconds patience, auto start, Arrays memory) {
    start(*group.raw_group());
    auto done = std::make_shared<std::packaged_task<void()>>(
        [stream = stream, memory = std::move(memory)] { mx::scheduler::check_error(stream); });
    auto result = done->get_future();
    mx::scheduler::enqueue(stream, [done] { (*done)(); });
    if (result.wait_for(patience) == std::future_status::timeout) {
      fail("a rank has not answered for ", patience.count(), " s, which ", kTimeoutVariable, " sets");
    }
    result.get();
  }

  void require_alive() const {
    if (has_failed) fail("Rank ", group.rank(), " has lost its group: ", failure, ". Start all ranks again.");
  }
};

Link* joined = nullptr;

Link& link() {
  if (!joined) fail("This process has not joined a group.");
  return *joined;
}

void require_size(int wanted, int found) {
  if (wanted ? found == wanted : found > 1) return;
  std::string count = wanted ? std::to_string(wanted) : "several";
  fail("It runs on ", count, " ranks, and the group has ", found, ". ", kHowToStart);
}

// The ring would wait for every host before it told its size.
void check_hostfile(int size) {
  const char* path = std::getenv("MLX_HOSTFILE");
  if (!path) return;
  auto hosts = nlohmann::json::parse(std::ifstream(path), nullptr, false);
  if (!hosts.is_array()) fail("MLX_HOSTFILE names ", path, ", which is no JSON list of several ranks. ", kHowToStart);
  require_size(size, int(hosts.size()));
}

// The ring waits for its neighbour with no limit, so another thread does that.
mx::distributed::Group connect() {
  static auto& attempt = *new std::future<mx::distributed::Group>;
  const Seconds patience = timeout();
  if (!attempt.valid()) {
    std::packaged_task task([] { return mx::distributed::init(/* strict */ true); });
    attempt = task.get_future();
    std::thread(std::move(task)).detach();
  }
  auto since = std::chrono::steady_clock::now();
  while (attempt.wait_for(std::chrono::milliseconds(100)) == std::future_status::timeout) {
    if (std::chrono::steady_clock::now() - since > patience) {
      fail("The other ranks have not joined within ", patience.count(), " s, which ", kTimeoutVariable, " sets.");
    }
    allow_interruption();
    if (!attempt.valid()) return joined ? joined->group : connect();  // Another thread has taken the outcome.
  }
  try {
    return attempt.get();
  } catch (const std::exception& error) {
    fail("It runs on several ranks, and MLX found no group: ", error.what(), ". ", kHowToStart);
  }
}

bool is_small(const mx::array& x) { return x.nbytes() * (link().group.size() - 1) <= kSmallBytes; }

// The same memory, held by an array that is no part of the graph.
mx::array apart(const mx::array& x) {
  mx::array alias(x.shape(), x.dtype(), nullptr, {});
  alias.copy_shared_buffer(x);
  return alias;
}

// The engine moves bare bytes, so ranks that are out of step would take each other's for their own. So a stamp goes
// first, and a small array with it.
void run_exchange(Link& link, Seconds patience, uint32_t stamp, const mx::array& x, mx::array& result, bool sums) {
  const size_t ranks = link.group.size(), carried = !sums && is_small(x) ? x.nbytes() : 0;
  const int length = int(sizeof stamp + carried);
  mx::array sent = allocated({length}, mx::uint8), received = allocated({int(ranks), length}, mx::uint8);
  std::memcpy(sent.data<char>(), &stamp, sizeof stamp);
  if (carried) std::memcpy(sent.data<char>() + sizeof stamp, x.data<char>(), carried);
  link.await(patience, [&](Engine& engine) { engine.all_gather(sent, received, link.stream); }, {sent, received});
  for (size_t rank = 0; rank < ranks; ++rank) {
    const char* row = received.data<char>() + rank * length;
    if (std::memcmp(row, &stamp, sizeof stamp)) fail("the ranks made different calls, or gave different inputs");
    if (carried) std::memcpy(result.data<char>() + rank * carried, row + sizeof stamp, carried);
  }
  if (carried == x.nbytes()) return;
  auto move = sums ? &Engine::all_sum : &Engine::all_gather;
  link.await(patience, [&](Engine& engine) { (engine.*move)(x, result, link.stream); }, {x, result});
}

// After a failure each one gives zeros at once, so that the call's graph runs to its end, where the failure is raised.
class Collective : public mx::UnaryPrimitive {
 public:
  Collective(uint32_t stamp, bool sums) : UnaryPrimitive(link().waiting), stamp_(stamp), sums_(sums) {}

  const char* name() const override { return "Collective"; }

  void eval_gpu(const Arrays&, mx::array&) override { fail("A collective was sent to the GPU."); }

  void eval_cpu(const Arrays& inputs, mx::array& output) override {
    output.set_data(mx::allocator::malloc(output.nbytes()));
    auto task = [patience = patience_, stamp = stamp_, sums = sums_, x = apart(inputs[0]),
                 result = apart(output)]() mutable {
      Link& own = link();
      try {
        if (!own.has_failed) return run_exchange(own, patience, stamp, x, result, sums);
      } catch (const std::exception& error) {
        own.failure = error.what();
        own.has_failed = true;
      }
      if (result.nbytes()) std::memset(result.data<char>(), 0, result.nbytes());
    };
    mx::cpu::get_command_encoder(stream()).dispatch(std::move(task));
  }

 private:
  Seconds patience_ = timeout();
  uint32_t stamp_;
  bool sums_;
};

}  // namespace

RankInfo join(int size) {
  if (!joined) {
    check_hostfile(size);
    mx::distributed::Group group = connect();
    if (!joined) joined = new Link{group};
  }
  joined->require_alive();
  require_size(size, joined->group.size());
  return place();
}

RankInfo place() { return {link().group.rank(), link().group.size()}; }

bool is_lost() try {
  if (joined) mx::synchronize(joined->waiting);
  return joined && joined->has_failed;
} catch (const std::exception&) {  // The device has failed in a collective's input. A destructor may be asking.
  return true;
}

RankInfo meet(const Requirements& requirements) {
  const RankInfo own = join(requirements.size);
  auto all = gather({requirements.fingerprint, requirements.rank.value_or(own.rank)});
  for (int rank = 0; rank < own.size; ++rank) {
    if (all[2 * rank] != all[0]) fail("Ranks 0 and ", rank, " have different models. Copy the files of one export.");
    if (all[2 * rank + 1] != rank) fail("Rank ", rank, " has the file of rank ", all[2 * rank + 1], ".");
  }
  return own;
}

std::vector<int64_t> gather(const std::vector<int64_t>& values) {
  Sequence sequence;
  mx::array all = sequence.all_gather(copied(values.data(), {int(values.size())}, mx::int64));
  evaluate({all});
  sequence.require_success();
  return {all.data<int64_t>(), all.data<int64_t>() + all.size()};
}

mx::array Sequence::exchange(const mx::array& x, bool sums) {
  link().require_alive();
  mx::Shape shape = x.shape(), described = shape;
  described.push_back(2 * int(x.dtype().val()) + sums);
  stamp_ = crc32({reinterpret_cast<const uint8_t*>(described.data()), described.size() * sizeof described[0]}, stamp_);
  if (!sums) shape.insert(shape.begin(), link().group.size());
  Arrays inputs{mx::contiguous(x, false, link().waiting)};
  if (last_) inputs.push_back(*last_);
  return last_.emplace(std::move(shape), x.dtype(), std::make_shared<Collective>(stamp_, sums), std::move(inputs));
}

mx::array Sequence::all_gather(const mx::array& x) { return exchange(x, false); }

mx::array Sequence::all_sum(const mx::array& x) {
  if (!is_small(x)) return exchange(x, true);
  const mx::Stream s = link().waiting;
  const bool is_half = x.dtype() == mx::float16 || x.dtype() == mx::bfloat16;
  mx::array terms = mx::astype(all_gather(x), is_half ? mx::float32 : x.dtype(), s);
  return mx::astype(mx::sum(terms, 0, false, s), x.dtype(), s);
}

void Sequence::require_success() const {
  if (last_) link().require_alive();
}

}  // namespace pomona::mlx::group
