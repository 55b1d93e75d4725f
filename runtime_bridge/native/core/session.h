// The one owner of a model's state, its sidecar folder and whether it is half written.
#pragma once

#include <executorch/runtime/backend/interface.h>

#include <exception>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace pomona {

namespace et = executorch::runtime;

// The compile spec that describes a delegate's method. compile_specs/signature.py writes it.
inline constexpr std::string_view kSignatureKey = "pomona.signature";

// The value of one mutated buffer, in a backend's own form.
struct Buffer {
  virtual ~Buffer() = default;
  virtual std::unique_ptr<Buffer> copy() const = 0;
};

// What a model's Core AI delegates are asked for, and what they came to.
struct CoreAIUse {
  std::string compute;                                       // Empty for the unit that the file asks for.
  std::map<std::string, std::string> assets;                 // For each set of assets, the kind that was loaded.
  std::set<std::pair<bool, std::string>> placements;         // Whether the runtime is the system's, and the unit.
  std::map<std::string, std::vector<int64_t>> listed_sizes;  // The only values that a symbol may have.
};

// One process among those that run a model with collectives.
struct RankInfo {
  int rank, size;
};

// Delegates hold no state. They use that of the session whose Scope they are run in, one thread at a time.
class Session {
 public:
  Session() = default;
  Session(Session&&) = default;

  std::filesystem::path sidecar_dir;              // Empty if the sidecars come through ExecuTorch.
  std::map<std::string, std::string> signatures;  // By method.
  std::string error;                              // The last failure, in full. ExecuTorch carries only a code.
  std::exception_ptr interruption;                // What the host threw to end the last call, if it did.
  CoreAIUse coreai;
  std::optional<RankInfo> place;  // None for a model that runs alone.
  // For a shard of a model: a checksum of all inputs since the last reset, which has to be the same on every rank.
  std::optional<uint32_t> history;

  // Null while the buffer has its initial value. Each backend starts its names with its own.
  std::unique_ptr<Buffer>& buffer(const std::string& name) { return buffers_[name]; }

  // The state is half written from the start of a write to its end, so also for good if the write fails.
  void begin_write() { is_half_written_ = true; }
  void end_write(bool has_changed);
  uint64_t writes() const { return writes_; }
  void require_whole() const;

  void reset();
  Session fork() const;

  // The session of the load or call that this thread is in, or null.
  static Session* current();

  class Scope {
   public:
    explicit Scope(Session& session);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    Session* outer_;
  };

 private:
  std::map<std::string, std::unique_ptr<Buffer>> buffers_;
  uint64_t writes_ = 0;
  bool is_half_written_ = false;
};

// How a delegate finds its session. One that ExecuTorch loads outside any Scope is given a session, which the methods
// that share its state join if they are loaded with the same allocator, as those of one Module or Program are.
class Membership {
 public:
  Membership(et::BackendInitContext& context, et::ArrayRef<et::CompileSpec> specs);

  Session& session() const;

  // Whether the host's own way to load a file gives all methods one planned memory, as ExecuTorch's Python Runtime
  // does.
  static inline bool host_overlays_methods = false;

 private:
  std::shared_ptr<Session> given_;
};

// `check_interruption` for a wait outside any call of ExecuTorch's. It throws the host's own exception.
void check_interruption_in_wait();

// ExecuTorch says why it failed only in its log. From now on, the first error inside a session goes to the session.
void capture_log();

// Logs the exception that is being handled, and keeps its message in the current session.
et::Error report_exception() noexcept;

// Gives an output its shape for this call.
void resize_output(executorch::aten::Tensor& tensor, executorch::aten::ArrayRef<executorch::aten::SizesType> shape);

}  // namespace pomona
