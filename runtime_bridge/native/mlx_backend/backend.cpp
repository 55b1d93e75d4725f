#include "mlx_backend/backend.h"

#include <chrono>
#include <mutex>
#include <utility>

#include "core/process.h"
#include "mlx_backend/delegate.h"
#include "mlx_backend/tokens/pass.h"

namespace pomona::mlx {
namespace {

constexpr std::chrono::milliseconds kUninterruptedTime{50};

// Made when MLX is first used, and never destroyed, because a model may outlive main().
struct Streams {
  ForkGuard fork_guard;
  std::mutex lock;  // They serve one thread at a time.
  std::mutex dropped_lock;
  std::vector<std::unique_ptr<Delegate>> dropped;

  static Streams& get() {
    static auto& streams = *new Streams;
    return streams;
  }

  // Destroys the dropped delegates, unless the streams are busy: then their user does so when it has finished.
  void destroy_dropped() {
    std::lock_guard guard(dropped_lock);
    if (dropped.empty()) return;
    if (std::unique_lock held(lock, std::try_to_lock); held) {
      dropped.clear();
      clear_cache();  // Or MLX keeps the weights' memory for itself.
    }
  }
};

// One thread's use of the streams.
struct StreamLock {
  Streams& streams = Streams::get();

  StreamLock() {
    streams.fork_guard.require("MLX");
    streams.lock.lock();
  }
  StreamLock(const StreamLock&) = delete;
  ~StreamLock() {
    streams.lock.unlock();
    streams.destroy_dropped();
  }
};

class Backend final : public et::BackendInterface {
 public:
  bool is_available() const override { return true; }

  et::Result<et::DelegateHandle*> init(et::BackendInitContext& context, et::FreeableBuffer* payload,
                                       et::ArrayRef<et::CompileSpec> specs) const override try {
    StreamLock lock;
    auto* delegate = new Delegate(bytes_of(*payload), context.get_named_data_map(), Membership(context, specs));
    payload->Free();
    return delegate;
  } catch (...) {
    return report_exception();
  }

  et::Error execute(et::BackendExecutionContext&, et::DelegateHandle* handle,
                    et::Span<et::EValue*> arguments) const override try {
    StreamLock lock;
    static_cast<Delegate*>(handle)->execute(arguments);
    return et::Error::Ok;
  } catch (...) {
    return report_exception();
  }

  // It never waits for a call: under Python the caller holds the GIL, and every other thread would wait too.
  void destroy(et::DelegateHandle* handle) const override {
    Streams& streams = Streams::get();
    if (streams.fork_guard.is_inherited()) return;
    {
      std::lock_guard guard(streams.dropped_lock);
      streams.dropped.emplace_back(static_cast<Delegate*>(handle));
    }
    streams.destroy_dropped();
  }
};

}  // namespace

void allow_interruption() {
  thread_local auto last = std::chrono::steady_clock::now();
  if (std::chrono::steady_clock::now() - last < kUninterruptedTime) return;
  struct Pause {
    Pause() { Streams::get().lock.unlock(); }
    ~Pause() { Streams::get().lock.lock(); }
  } pause;
  check_interruption();
  last = std::chrono::steady_clock::now();
}

int join_group(int size) {
  StreamLock lock;
  return group::join(size).rank;
}

std::vector<int64_t> gather_from_ranks(const std::vector<int64_t>& values) {
  StreamLock lock;
  return group::gather(values);
}

et::Error register_backend() {
  static const et::Error result = [] {
    generation::device = &generation_device();
    return et::register_backend({kBackendName, new Backend});
  }();
  return result;
}

}  // namespace pomona::mlx
