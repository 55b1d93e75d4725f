// The Python module: registration, and the binding of Model.

#include <executorch/runtime/platform/platform.h>
#include <executorch/runtime/platform/runtime.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <list>

#include "core/error.h"
#include "core/kernels.h"
#include "core/model.h"
#include "core/process.h"
#include "mlx_backend/backend.h"
#include "python/coreai_backend.h"
#include "python/interruption.h"
#include "python/recording.h"
#include "python/tensors.h"

namespace pomona::python {
namespace {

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

// As in eager, the draws follow from torch.manual_seed.
uint64_t key_from_torch() {
  nb::gil_scoped_acquire gil;
  return nb::cast<uint64_t>(nb::module_::import_("torch").attr("randint")(1LL << 62, nb::tuple()).attr("item")());
}

void register_backends() {
  static const bool done = [] {
    et::runtime_init();
    capture_log();
    check_interruption = check_signals;
    draw_key = key_from_torch;
    register_kernels();
    Membership::host_overlays_methods = true;
    return mlx::register_backend() == et::Error::Ok && register_coreai_backend() == et::Error::Ok;
  }();
  if (!done) fail("ExecuTorch did not accept pomona's backends.");
}

nb::object signature(const Model& model, const std::string& method) {
  const auto& signatures = model.session().signatures;
  auto found = signatures.find(method);
  if (found == signatures.end()) return nb::none();
  return nb::bytes(found->second.data(), found->second.size());
}

nb::list run(Model& model, const std::string& method, nb::list inputs) {
  const auto& orders = model.dim_orders(method);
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
      const auto& order = orders.at(values.size());
      if (order.size() != array.ndim()) fail("Input ", values.size(), " needs ", order.size(), " dimensions.");
      values.emplace_back(*tensors.emplace_back(view_of(array, order)));
    }
  }
  auto results = [&] {
    nb::gil_scoped_release unlocked;
    return model.run(method, values);
  }();
  nb::list outputs;
  for (const auto& result : results) outputs.append(to_python(result, true));
  return outputs;
}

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
  bind_session(module);
  using Path = std::filesystem::path;
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<Model>(module, "Model")
      .def(nb::init<const Path&, const std::vector<Path>&, const Path&>(), Unlocked())
      .def_prop_ro("methods", &Model::methods)
      .def_prop_ro("session", &Model::session)
      .def("require_own_process", &Model::require_own_process)
      .def("signature", signature)
      .def("dim_orders", &Model::dim_orders)
      .def("run", run)
      .def("reset", &Model::reset, Unlocked())
      .def("fork", &Model::fork, Unlocked());
}

}  // namespace pomona::python
