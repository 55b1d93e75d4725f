#include "mlx_backend/backend.h"

#include <mlx/memory.h>

#include <mutex>

#include "mlx_backend/delegate.h"

namespace pomona::mlx {
namespace {

class Backend final : public et::BackendInterface {
 public:
  bool is_available() const override { return true; }

  et::Result<et::DelegateHandle*> init(et::BackendInitContext& context, et::FreeableBuffer* payload,
                                       et::ArrayRef<et::CompileSpec> specs) const override try {
    std::lock_guard guard(lock_);
    record_signature(context, specs);
    auto* delegate = new Delegate(bytes_of(*payload), context.get_named_data_map());
    payload->Free();
    return delegate;
  } catch (...) {
    return report_exception();
  }

  et::Error execute(et::BackendExecutionContext&, et::DelegateHandle* handle,
                    et::Span<et::EValue*> arguments) const override try {
    std::lock_guard guard(lock_);
    static_cast<Delegate*>(handle)->execute(arguments);
    return et::Error::Ok;
  } catch (...) {
    return report_exception();
  }

  void destroy(et::DelegateHandle* handle) const override {
    std::lock_guard guard(lock_);
    delete static_cast<Delegate*>(handle);
    mx::clear_cache();  // Or MLX keeps the weights' memory for itself.
  }

 private:
  mutable std::mutex lock_;  // The streams serve one thread at a time.
};

}  // namespace

et::Error register_backend() {
  static const et::Error result = et::register_backend({"PomonaMLX", new Backend});
  return result;
}

}  // namespace pomona::mlx
