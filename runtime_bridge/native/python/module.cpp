// The Python module: registration, and the binding of Model.

#include <executorch/runtime/platform/runtime.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "core/error.h"
#include "core/kernels.h"
#include "core/model.h"
#include "core/process.h"
#include "coreai/backend.h"
#include "mlx_backend/backend.h"
#include "python/coreai_driver.h"
#include "python/generation.h"
#include "python/interruption.h"
#include "python/recording.h"
#include "python/storage.h"
#include "python/values.h"

namespace pomona::python {
namespace {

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
    return mlx::register_backend() == et::Error::Ok && coreai::register_backend(kDriver) == et::Error::Ok;
  }();
  if (!done) fail("ExecuTorch did not accept pomona's backends.");
}

nb::object signature(const Model& model, const std::string& method) {
  const auto& signatures = model.session().signatures;
  auto found = signatures.find(method);
  if (found == signatures.end()) return nb::none();
  return nb::bytes(found->second.data(), found->second.size());
}

std::pair<int, int> place(const Model& model) {
  auto [rank, size] = model.session().place.value_or(RankInfo{0, 1});
  return {rank, size};
}

int join_group(int size) {
  Session session;  // It carries Ctrl-C.
  Session::Scope scope(session);
  try {
    return mlx::join_group(size);
  } catch (const Error&) {
    if (session.interruption) std::rethrow_exception(session.interruption);
    throw;
  }
}

Sizes bind_sizes(nb::bytes signature, nb::list inputs) {
  return Signature::from_bytes(bytes_of(signature)).bind(values_of(inputs));
}

nb::list run(Model& model, const std::string& method, nb::list inputs) {
  std::vector<Value> values = values_of(inputs);
  std::unique_lock<std::timed_mutex> held;
  std::vector<Value> results;
  {
    nb::gil_scoped_release unlocked;
    held = model.lock();
    results = model.run(method, std::move(values));
  }
  nb::list outputs;
  for (const auto& result : results) outputs.append(to_python(result));
  return outputs;
}

void reset(Model& model) {
  auto held = model.lock();
  model.reset();
}

std::unique_ptr<Model> fork_model(const Model& model) {
  auto held = model.lock();
  return model.fork();
}

void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyErr_SetObject(nb::module_::import_("pomona.errors").attr("PomonaError").ptr(), text_of(error.what()).ptr());
  }
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // A model that lives until exit is no leak.
  nb::register_exception_translator(translate);
  import_torch();
  module.def("register_backends", register_backends);
  bind_recording(module.def_submodule("recording"));
  bind_timeline(module.def_submodule("timeline"));
  bind_storage(module);
  module.def("bind", bind_sizes);
  module.def("are_plain_tensors", are_plain_tensors);
  module.def("match_arguments", match_arguments);
  using Path = std::filesystem::path;
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  module.def("join_group", join_group, Unlocked());
  nb::class_<Model>(module, "Model")
      .def(nb::init<const Path&, const Path&, const std::string&>(), Unlocked())
      .def_prop_ro("methods", &Model::methods)
      .def_prop_ro("assets", [](const Model& self) { return self.session().coreai.assets; })
      .def_prop_ro("placements", [](const Model& self) { return self.session().coreai.placements; })
      .def_prop_ro("listed_sizes", [](const Model& self) { return self.session().coreai.listed_sizes; })
      .def_prop_ro("place", place)
      .def("signature", signature)
      .def("input_count", &Model::input_count)
      .def("run", run)
      .def("reset", reset, Unlocked())
      .def("fork", fork_model, Unlocked());
  bind_generation(module.def_submodule("generation"));
}

}  // namespace pomona::python
