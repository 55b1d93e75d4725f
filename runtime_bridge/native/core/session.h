// What a loaded model shares with its delegates, which ExecuTorch's own channels are too narrow to carry.
#pragma once

#include <executorch/runtime/backend/interface.h>

#include <any>
#include <filesystem>
#include <map>
#include <string>

namespace pomona {

namespace et = executorch::runtime;

// Methods that are loaded inside one Session::Scope share their state and find their sidecars.
// A method that is loaded outside any keeps its state to itself.
struct Session {
  std::filesystem::path sidecar_dir;
  std::map<std::string, std::string> signatures;  // By method.
  std::map<std::string, std::any> shared;         // What each backend keeps for all of its delegates.
  std::string error;                              // The last failure, in full.
  uint64_t resets = 0;                            // Raise it, and the state returns to its initial values.
  uint64_t writes = 0;                            // How often a delegate has changed the state.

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
};

// Gives the current session, if any, the signature that travels in a delegate's compile specs.
void record_signature(const et::BackendInitContext& context, et::ArrayRef<et::CompileSpec> specs);

// Logs the exception that is being handled, and keeps its message in the current session.
et::Error report_exception() noexcept;

// Gives an output its shape for this call.
void resize_output(executorch::aten::Tensor& tensor, executorch::aten::ArrayRef<executorch::aten::SizesType> shape);

}  // namespace pomona
