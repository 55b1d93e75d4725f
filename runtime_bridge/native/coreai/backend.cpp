#include "coreai/backend.h"

#include "core/data_file.h"
#include "core/process.h"
#include "coreai/engine.h"

namespace pomona::coreai {
namespace {

const ForkGuard& fork_guard() {
  static const ForkGuard first_use;
  return first_use;
}

struct Delegate {
  Membership membership;
  Engine engine;
};

class Backend final : public et::BackendInterface {
 public:
  bool is_available() const override { return true; }

  et::Result<et::DelegateHandle*> init(et::BackendInitContext& context, et::FreeableBuffer* payload,
                                       et::ArrayRef<et::CompileSpec> specs) const override try {
    fork_guard().require("Core AI");
    Membership membership(context, specs);
    auto* delegate = new Delegate{membership, {bytes_of(*payload), context.get_named_data_map(), membership.session()}};
    payload->Free();
    return delegate;
  } catch (...) {
    return report_exception();
  }

  et::Error execute(et::BackendExecutionContext&, et::DelegateHandle* handle,
                    et::Span<et::EValue*> arguments) const override try {
    fork_guard().require("Core AI");
    auto* delegate = static_cast<Delegate*>(handle);
    delegate->engine.execute(arguments, delegate->membership.session());
    return et::Error::Ok;
  } catch (...) {
    return report_exception();
  }

  void destroy(et::DelegateHandle* handle) const override { delete static_cast<Delegate*>(handle); }
};

}  // namespace

et::Error register_backend(const PomonaDriver& table) {
  static const et::Error result = [&] {
    driver::install(table);
    return et::register_backend({"PomonaCoreAI", new Backend});
  }();
  return result;
}

bool is_inherited() { return fork_guard().is_inherited(); }

}  // namespace pomona::coreai
