#include "python/coreai_driver.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "coreai/backend.h"
#include "coreai/driver.h"
#include "python/interruption.h"
#include "python/values.h"

namespace pomona::python {
namespace {

// A handle is a reference to a Python object.
nb::handle object_of(void* handle) { return static_cast<PyObject*>(handle); }
void* handle_of(nb::object object) { return object.release().ptr(); }

nb::object from_driver(const char* name) {
  return nb::module_::import_("pomona.runtime_bridge.coreai.driver").attr(name);
}

// Runs `work` with the GIL, and turns whatever it throws into a reply.
template <typename Work>
auto answer(PomonaReply* reply, Work work) noexcept {
  try {
    nb::gil_scoped_acquire gil;
    try {
      return work();
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) interrupt(error);
      bool is_ours = error.matches(nb::module_::import_("pomona.errors").attr("PomonaError"));
      nb::bytes why(nb::str(error.value()).attr("encode")("utf-8", "replace"));
      (is_ours ? reply->fail : reply->decline)(reply, why.c_str());
    }
  } catch (const std::exception& error) {
    reply->fail(reply, error.what());
  }
  return decltype(work())();
}

void give(PomonaReply* reply, const char* name, const Array& array, bool is_state = false) {
  PomonaArgument argument{name, coreai::lent(array), nullptr, is_state};
  reply->give(reply, &argument);
}

void device(PomonaDevice* found, PomonaReply* reply) {
  answer(reply, [&] { *found = {"macOS", nullptr, nullptr, nb::cast<bool>(from_driver("is_system")())}; });
}

void* load(const PomonaAsset* asset, PomonaReply* reply) {
  return answer(reply, [&] {
    return handle_of(from_driver("Model")(std::filesystem::path(asset->path), asset->compute, asset->is_bundle,
                                          asset->expects_reshapes));
  });
}

void* load_function(void* model, const char* name, PomonaReply* reply) {
  return answer(reply, [&] {
    nb::object function = from_driver("Function")(object_of(model), text_of(name));
    for (nb::handle each : function.attr("parameters")()) {
      Array array{nb::cast<std::string>(each[1]), nb::cast<Shape>(each[2]), {}};
      give(reply, nb::cast<const char*>(each[0]), array, nb::cast<bool>(each[3]));
    }
    return handle_of(function);
  });
}

void run(void* function, const PomonaArgument* arguments, size_t count, PomonaReply* reply) {
  answer(reply, [&] {
    nb::dict inputs, states;
    for (const PomonaArgument& each : std::span(arguments, count)) {
      (each.is_state ? states : inputs)[each.name] =
          each.held ? nb::borrow(object_of(each.held)) : view_of(coreai::array_of(each.array));
    }
    auto outputs = nb::cast<nb::dict>(object_of(function)(inputs, states));
    for (auto [name, output] : outputs) give(reply, nb::cast<const char*>(name), memory_of(output));
  });
}

void* make_state(void*, const PomonaArgument* initial, PomonaReply* reply) {
  return answer(reply, [&] {
    Array values = coreai::array_of(initial->array);
    if (!values.data) values = converted(values, values.dtype);
    return handle_of(from_driver("make_state")(view_of(values)));
  });
}

void* copy_state(void* state, PomonaReply* reply) {
  return answer(reply, [&] { return handle_of(from_driver("copy_state")(object_of(state))); });
}

void read_state(void* state, PomonaReply* reply) {
  answer(reply, [&] { give(reply, "", memory_of(from_driver("memory_of")(object_of(state)))); });
}

void release(void* handle) {
  if (!nb::is_alive() || coreai::is_inherited()) return;  // Core AI's threads are gone in a fork.
  nb::gil_scoped_acquire gil;
  object_of(handle).dec_ref();
}

void warn(const char* text) {
  nb::gil_scoped_acquire gil;
  nb::module_::import_("logging").attr("getLogger")("pomona").attr("warning")("%s", text_of(text));
}

}  // namespace

const PomonaDriver kDriver{device,     load,       nullptr, load_function, run,    make_state,
                           copy_state, read_state, release, warn,          nullptr};

}  // namespace pomona::python
