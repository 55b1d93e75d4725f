#include "python/passes.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "mlx_backend/tokens/pass.h"
#include "python/values.h"

namespace pomona::python {
namespace {

using mlx::Pass;

Pass queue(Model& model, const std::string& method, nb::list inputs, const Pass* earlier,
           const std::vector<int64_t>& seen, std::tuple<float, int, float, float, float> sampling) {
  std::vector<Value> values = values_of(inputs);
  nb::gil_scoped_release unlocked;
  auto how = std::apply([](auto... settings) { return mlx::Sampling{settings...}; }, sampling);
  return Pass(model, method, std::move(values), earlier, seen, how);
}

}  // namespace

void bind_passes(nb::module_ module) {
  nb::class_<Pass>(module, "Pass")
      .def_static("serves", Pass::serves)
      .def_static("queue", queue, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("token", &Pass::token, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace pomona::python
