// The Python module: registration, and a loaded .pte whose delegates share one session.

#include <executorch/extension/module/module.h>
#include <executorch/runtime/platform/platform.h>
#include <executorch/runtime/platform/runtime.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <list>

#include "core/error.h"
#include "core/session.h"
#include "mlx_backend/backend.h"
#include "python/coreai_backend.h"
#include "python/recording.h"
#include "python/tensors.h"

namespace pomona::python {
namespace {

using executorch::extension::Module;

// ExecuTorch says why it failed only in its log. Inside a session, the first error goes there, and not to stderr.
void capture_log() {
  static const auto emit = et::get_pal_impl()->emit_log_message;
  auto capture = [](et_timestamp_t time, et_pal_log_level_t level, const char* file, const char* function, size_t line,
                    const char* message, size_t length) {
    Session* session = Session::current();
    if (!session || level == et_pal_log_level_t::kFatal)
      return emit(time, level, file, function, line, message, length);
    if (level == et_pal_log_level_t::kError && session->error.empty()) session->error.assign(message, length);
  };
  // register_pal() does just this, but prints a warning, because ExecuTorch's own bindings have called it already.
  const_cast<et::PalImpl*>(et::get_pal_impl())->emit_log_message = capture;
}

void register_backends() {
  static const bool done = [] {
    et::runtime_init();
    capture_log();
    return mlx::register_backend() == et::Error::Ok && register_coreai_backend() == et::Error::Ok;
  }();
  if (!done) fail("ExecuTorch did not accept pomona's backends.");
}

// Not thread-safe: Model holds a lock around every use.
class Program {
 public:
  Program(const std::filesystem::path& path, const std::vector<std::filesystem::path>& data,
          const std::filesystem::path& sidecar_dir, nb::object context)
      : context_(context), module_(path.string(), std::vector<std::string>(data.begin(), data.end())) {
    session_.sidecar_dir = sidecar_dir;
    session_.shared[kLoadContext] = nb::handle(context_);
    nb::gil_scoped_release unlocked;
    Session::Scope scope(session_);
    if (module_.load(et::Program::Verification::InternalConsistency) != et::Error::Ok) {
      fail("It is truncated or damaged, or is no .pte file. ", session_.error);
    }
    auto names = module_.method_names();
    check(names.error());
    methods.assign(names->begin(), names->end());
    std::ranges::sort(methods);
    for (const auto& method : methods) check(module_.load_method(method));
  }

  nb::object signature(const std::string& method) const {
    auto found = session_.signatures.find(method);
    if (found == session_.signatures.end()) return nb::none();
    return nb::bytes(found->second.data(), found->second.size());
  }

  // For each input, None or the dim order in which the method wants its memory.
  nb::list dim_orders(const std::string& method) {
    auto meta = module_.method_meta(method);
    check(meta.error());
    nb::list orders;
    for (size_t i = 0; i < meta->num_inputs(); ++i) {
      auto tag = meta->input_tag(i);
      bool is_tensor = tag.ok() && *tag == et::Tag::Tensor;
      orders.append(is_tensor ? nb::cast(dim_order(*meta, i)) : nb::none());
    }
    return orders;
  }

  nb::list run(const std::string& method, nb::list inputs) {
    Session::Scope scope(session_);
    auto meta = module_.method_meta(method);
    check(meta.error());
    std::vector<Array> arrays;
    std::vector<executorch::extension::TensorPtr> tensors;
    std::vector<et::EValue> values;
    std::list<executorch::aten::ArrayRef<char>> texts;
    for (nb::handle input : inputs) {
      if (input.is_none()) {
        values.emplace_back();
      } else if (nb::isinstance<nb::bool_>(input)) {
        values.emplace_back(nb::cast<bool>(input));
      } else if (nb::isinstance<nb::int_>(input)) {
        values.emplace_back(nb::cast<int64_t>(input));
      } else if (nb::isinstance<nb::float_>(input)) {
        values.emplace_back(nb::cast<double>(input));
      } else if (nb::isinstance<nb::str>(input)) {
        const char* text = nb::borrow<nb::str>(input).c_str();
        values.emplace_back(&texts.emplace_back(text, std::strlen(text)));
      } else {
        const Array& array = arrays.emplace_back(array_of(input));
        auto order = dim_order(*meta, values.size());
        if (order.size() != array.ndim()) fail("Input ", values.size(), " needs ", order.size(), " dimensions.");
        values.emplace_back(*tensors.emplace_back(view_of(array, std::move(order))));
      }
    }
    auto results = [&] {
      nb::gil_scoped_release unlocked;
      return module_.execute(method, values);
    }();
    check(results.error());
    nb::list outputs;
    for (const auto& result : *results) outputs.append(to_python(result, true));
    return outputs;
  }

  // Loading a method again is the only way to restore the buffers that ExecuTorch holds.
  void reset(const std::vector<std::string>& reloaded) {
    nb::gil_scoped_release unlocked;
    Session::Scope scope(session_);
    ++session_.resets;
    for (const auto& method : reloaded) {
      module_.unload_method(method);
      check(module_.load_method(method));
    }
  }

  uint64_t writes() const { return session_.writes; }

  std::vector<std::string> methods;

 private:
  void check(et::Error error) const {
    if (error == et::Error::Ok) return;
    if (session_.error.empty()) fail("ExecuTorch failed with ", et::to_string(error), ".");
    fail(session_.error);
  }

  std::vector<uint8_t> dim_order(const et::MethodMeta& meta, size_t input) const {
    auto tensor = meta.input_tensor_meta(input);
    check(tensor.error());
    return {tensor->dim_order().begin(), tensor->dim_order().end()};
  }

  nb::object context_;
  Session session_;
  Module module_;
};

void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // A damaged file can put any bytes into a message.
    auto message = nb::steal(PyUnicode_DecodeUTF8(error.what(), std::strlen(error.what()), "replace"));
    PyErr_SetObject(nb::module_::import_("pomona.errors").attr("PomonaError").ptr(), message.ptr());
  }
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // A model that lives until exit is no leak.
  nb::register_exception_translator(translate);
  module.def("register_backends", register_backends);
  bind_recording(module.def_submodule("recording"));
  nb::class_<Program>(module, "Program")
      .def(nb::init<const std::filesystem::path&, const std::vector<std::filesystem::path>&,
                    const std::filesystem::path&, nb::object>())
      .def_ro("methods", &Program::methods)
      .def_prop_ro("writes", &Program::writes)
      .def("signature", &Program::signature)
      .def("dim_orders", &Program::dim_orders)
      .def("run", &Program::run)
      .def("reset", &Program::reset);
}

}  // namespace pomona::python
