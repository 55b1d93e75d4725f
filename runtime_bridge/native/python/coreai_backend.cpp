#include "python/coreai_backend.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include <cstring>
#include <list>

#include "core/error.h"
#include "core/process.h"
#include "core/session.h"
#include "python/interruption.h"
#include "python/tensors.h"

namespace pomona::python {
namespace {

const Birthplace& birthplace() {
  static const Birthplace first_use;
  return first_use;
}

nb::object from_engine(const char* name) { return nb::module_::import_("pomona.runtime_bridge.coreai").attr(name); }

// An object of the engine's, which any thread may drop. A fork leaves it alone, as Core AI's threads are gone there.
class Held {
 public:
  explicit Held(nb::object object) : object_(object.release()) {}
  Held(const Held&) = delete;
  ~Held() {
    if (!nb::is_alive() || birthplace().is_inherited()) return;
    nb::gil_scoped_acquire gil;
    object_.dec_ref();
  }

  nb::handle get() const { return object_; }

 private:
  nb::handle object_;
};

struct State final : Buffer {
  Held array;

  explicit State(nb::object array) : array(std::move(array)) {}
  std::unique_ptr<Buffer> copy() const override {
    nb::gil_scoped_acquire gil;
    return std::make_unique<State>(from_engine("copy_state")(array.get()));
  }
};

struct Delegate {
  Membership membership;
  Held engine;
};

// Runs `work` with the GIL. A Python exception becomes a C++ one that holds no Python object.
template <typename Work>
auto with_python(Work work) {
  birthplace().require("Core AI");
  nb::gil_scoped_acquire gil;
  try {
    return work();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) interrupt(error);
    if (error.matches(nb::module_::import_("pomona.errors").attr("PomonaError"))) fail(nb::str(error.value()).c_str());
    fail("Core AI failed: ", nb::repr(error.value()).c_str());
  }
}

void write_output(nb::handle result, executorch::aten::Tensor& output) {
  auto array = array_of(result);
  if (scalar_type_of(array) != output.scalar_type()) fail("Core AI returned an output of the wrong dtype.");
  std::vector<executorch::aten::SizesType> shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  resize_output(output, {shape.data(), shape.size()});
  to_python(output, false).attr("copy_")(result);
}

class Backend final : public et::BackendInterface {
 public:
  bool is_available() const override { return true; }

  et::Result<et::DelegateHandle*> init(et::BackendInitContext& context, et::FreeableBuffer* payload,
                                       et::ArrayRef<et::CompileSpec> specs) const override try {
    Membership membership(context, specs);
    std::list<et::FreeableBuffer> fetched;
    auto fetch = [&](const std::string& key) -> nb::object {
      if (!context.get_named_data_map()) return nb::none();
      auto data = context.get_named_data_map()->get_data(key);
      if (!data.ok()) return nb::none();
      const auto& buffer = fetched.emplace_back(std::move(*data));
      return nb::steal(PyMemoryView_FromMemory((char*)buffer.data(), buffer.size(), PyBUF_READ));
    };
    return with_python([&]() -> et::DelegateHandle* {
      nb::bytes manifest(payload->data(), payload->size());
      nb::object engine = from_engine("open_engine")(manifest, nb::cpp_function(fetch), &membership.session());
      return new Delegate{membership, Held(std::move(engine))};
    });
  } catch (...) {
    return report_exception();
  }

  et::Error execute(et::BackendExecutionContext&, et::DelegateHandle* handle,
                    et::Span<et::EValue*> arguments) const override try {
    with_python([&] {
      auto* delegate = static_cast<Delegate*>(handle);
      Session& session = delegate->membership.session();
      session.require_whole();
      nb::handle engine = delegate->engine.get();
      size_t count = nb::cast<size_t>(engine.attr("input_count"));
      if (count > arguments.size()) fail("The Core AI payload belongs to another call.");
      nb::list inputs;
      for (size_t i = 0; i < count; ++i) inputs.append(to_python(*arguments[i], false));
      nb::object results = engine(inputs, &session);
      if (count + nb::len(results) != arguments.size()) fail("The Core AI payload belongs to another call.");
      for (nb::handle result : results) {
        if (!arguments[count]->isTensor()) fail("The Core AI payload belongs to another call.");
        write_output(result, arguments[count++]->toTensor());
      }
    });
    return et::Error::Ok;
  } catch (...) {
    return report_exception();
  }

  void destroy(et::DelegateHandle* handle) const override { delete static_cast<Delegate*>(handle); }
};

}  // namespace

void bind_session(nb::module_& module) {
  nb::class_<Session>(module, "Session")
      .def(nb::init<>())
      .def_prop_ro("sidecar_dir",
                   [](Session& self) { return self.sidecar_dir.empty() ? nb::none() : nb::cast(self.sidecar_dir); })
      .def_rw("assets", &Session::assets)
      .def("begin_write", &Session::begin_write)
      .def("end_write", &Session::end_write)
      .def("get",
           [](Session& self, const std::string& name) {
             auto* state = static_cast<State*>(self.buffer("coreai " + name).get());
             return state ? nb::borrow(state->array.get()) : nb::none();
           })
      .def("put", [](Session& self, const std::string& name, nb::object array) {
        self.buffer("coreai " + name) = std::make_unique<State>(std::move(array));
      });
}

et::Error register_coreai_backend() {
  static const et::Error result = et::register_backend({"PomonaCoreAI", new Backend});
  return result;
}

}  // namespace pomona::python
