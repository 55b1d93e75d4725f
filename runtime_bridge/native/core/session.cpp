#include "core/session.h"

#include <executorch/runtime/core/exec_aten/util/tensor_util.h>
#include <executorch/runtime/platform/log.h>

#include <string_view>
#include <utility>

#include "core/error.h"

namespace pomona {
namespace {
thread_local Session* active = nullptr;
}

Session* Session::current() { return active; }

Session::Scope::Scope(Session& session) : outer_(std::exchange(active, &session)) { session.error.clear(); }

Session::Scope::~Scope() { active = outer_; }

void record_signature(const et::BackendInitContext& context, et::ArrayRef<et::CompileSpec> specs) {
  for (const auto& spec : specs) {
    if (active && spec.key && std::string_view(spec.key) == "pomona.signature") {
      active->signatures[context.get_method_name()].assign(static_cast<char*>(spec.value.buffer), spec.value.nbytes);
    }
  }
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
