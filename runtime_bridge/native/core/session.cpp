#include "core/session.h"

#include <executorch/runtime/core/exec_aten/util/tensor_util.h>
#include <executorch/runtime/platform/log.h>
#include <executorch/runtime/platform/platform.h>

#include <mutex>
#include <optional>
#include <string_view>
#include <utility>

#include "core/error.h"
#include "core/kernels.h"
#include "core/process.h"

namespace pomona {
namespace {

thread_local Session* active = nullptr;

std::optional<std::string> find_spec(et::ArrayRef<et::CompileSpec> specs, std::string_view key) {
  for (const auto& spec : specs) {
    if (spec.key && spec.key == key) return std::string(static_cast<char*>(spec.value.buffer), spec.value.nbytes);
  }
  return std::nullopt;
}

std::shared_ptr<Session> shared_session(const et::MemoryAllocator* allocator, const std::string& state) {
  static std::mutex lock;
  static std::map<std::pair<const et::MemoryAllocator*, std::string>, std::weak_ptr<Session>> sessions;
  std::lock_guard guard(lock);
  std::erase_if(sessions, [](const auto& entry) { return entry.second.expired(); });
  auto& known = sessions[{allocator, state}];
  auto session = known.lock();
  if (!session) known = session = std::make_shared<Session>();
  return session;
}

}  // namespace

void Session::end_write(bool has_changed) {
  is_half_written_ = false;
  writes_ += has_changed;
}

void Session::require_whole() const {
  if (is_half_written_) {
    fail("An earlier call failed after it had changed part of the state. Call reset(), or load the model again.");
  }
}

void Session::reset() {
  buffers_.clear();
  if (history) history = 0;
  is_half_written_ = false;
}

Session Session::fork() const {
  require_whole();
  Session forked;
  forked.sidecar_dir = sidecar_dir;
  forked.signatures = signatures;
  forked.coreai = coreai;
  forked.place = place;
  forked.history = history;
  for (const auto& [name, buffer] : buffers_) {
    if (buffer) forked.buffers_[name] = buffer->copy();
  }
  return forked;
}

Session* Session::current() { return active; }

Session::Scope::Scope(Session& session) : outer_(std::exchange(active, &session)) { session.error.clear(); }

Session::Scope::~Scope() { active = outer_; }

Membership::Membership(et::BackendInitContext& context, et::ArrayRef<et::CompileSpec> specs) {
  register_kernels();  // ExecuTorch looks a method's kernels up after it has loaded its delegates.
  if (!active) {
    if (host_overlays_methods && find_spec(specs, "pomona.needs_own_memory")) {
      fail(
          "This file has state outside its delegates, which ExecuTorch's Runtime lets other methods overwrite. "
          "Use pomona.load().");
    }
    auto shared = find_spec(specs, "pomona.shared_state");
    given_ = shared ? shared_session(context.get_runtime_allocator(), *shared) : std::make_shared<Session>();
  } else if (auto signature = find_spec(specs, kSignatureKey)) {
    active->signatures[context.get_method_name()] = *signature;
  }
}

Session& Membership::session() const {
  if (!given_ && !active) fail("This method was loaded inside a pomona::Session::Scope, and has to be run in one.");
  return given_ ? *given_ : *active;
}

void check_interruption_in_wait() {
  if (active) return check_interruption();
  Session carrier;
  try {
    Session::Scope scope(carrier);
    check_interruption();
  } catch (const Error&) {
    if (carrier.interruption) std::rethrow_exception(carrier.interruption);
    throw;
  }
}

void capture_log() {
  static const auto emit = et::get_pal_impl()->emit_log_message;
  auto capture = [](et_timestamp_t time, et_pal_log_level_t level, const char* file, const char* function, size_t line,
                    const char* text, size_t length) {
    if (!active || level == et_pal_log_level_t::kFatal) return emit(time, level, file, function, line, text, length);
    if (level == et_pal_log_level_t::kError && active->error.empty()) active->error.assign(text, length);
  };
  // register_pal() does just this, but prints a warning if ExecuTorch's own bindings have called it already.
  const_cast<et::PalImpl*>(et::get_pal_impl())->emit_log_message = capture;
}

et::Error report_exception() noexcept {
  std::string message = "An unknown exception was thrown.";
  try {
    throw;
  } catch (const std::exception& error) {
    message = error.what();
  } catch (...) {
  }
  ET_LOG(Error, "%s", message.c_str());
  if (active) active->error = message;
  return et::Error::InvalidArgument;
}

void resize_output(executorch::aten::Tensor& tensor, executorch::aten::ArrayRef<executorch::aten::SizesType> shape) {
  if (size_t(tensor.dim()) != shape.size() || et::resize_tensor(tensor, shape) != et::Error::Ok) {
    fail("An output does not fit the shape that was planned for it at export.");
  }
  if (tensor.numel() && !tensor.const_data_ptr()) fail("An output has no memory. Export with alloc_graph_output.");
}

}  // namespace pomona
