#include "python/coreai_backend.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <cstring>
#include <list>

#include "core/error.h"
#include "core/session.h"
#include "python/tensors.h"

namespace pomona::python {
namespace {

// Runs `work` with the GIL. A Python exception becomes a C++ one that holds no Python object.
template <typename Work>
auto with_python(Work work) {
  nb::gil_scoped_acquire gil;
  try {
    return work();
  } catch (const nb::python_error& error) {
    if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();  // Raised again once Python has control.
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
    record_signature(context, specs);
    std::list<et::FreeableBuffer> fetched;
    auto fetch = [&](const std::string& key) -> nb::object {
      if (!context.get_named_data_map()) return nb::none();
      auto data = context.get_named_data_map()->get_data(key);
      if (!data.ok()) return nb::none();
      const auto& buffer = fetched.emplace_back(std::move(*data));
      return nb::steal(PyMemoryView_FromMemory((char*)buffer.data(), buffer.size(), PyBUF_READ));
    };
    return with_python([&]() -> et::DelegateHandle* {
      Session* session = Session::current();
      nb::handle shared = session ? std::any_cast<nb::handle>(session->shared.at(kLoadContext)) : nb::handle(Py_None);
      nb::object open = nb::module_::import_("pomona.runtime_bridge.coreai").attr("open_engine");
      nb::bytes manifest(payload->data(), payload->size());
      return open(manifest, nb::cpp_function(fetch), shared, context.get_method_name()).release().ptr();
    });
  } catch (...) {
    return report_exception();
  }

  et::Error execute(et::BackendExecutionContext&, et::DelegateHandle* handle,
                    et::Span<et::EValue*> arguments) const override try {
    with_python([&] {
      nb::handle engine(static_cast<PyObject*>(handle));
      size_t count = nb::cast<size_t>(engine.attr("input_count"));
      if (count > arguments.size()) fail("The Core AI payload belongs to another call.");
      nb::list inputs;
      for (size_t i = 0; i < count; ++i) inputs.append(to_python(*arguments[i], false));
      nb::object results = engine(inputs);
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

  void destroy(et::DelegateHandle* handle) const override {
    if (!nb::is_alive()) return;
    nb::gil_scoped_acquire gil;
    nb::handle(static_cast<PyObject*>(handle)).dec_ref();
  }
};

}  // namespace

et::Error register_coreai_backend() {
  static const et::Error result = et::register_backend({"PomonaCoreAI", new Backend});
  return result;
}

}  // namespace pomona::python
