#include "python/recording.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "mlx_backend/recording.h"
#include "mlx_backend/timeline.h"

namespace pomona::python {

void bind_recording(nanobind::module_ module) {
  using namespace mlx::recording;
  nanobind::class_<Operation>(module, "Operation")
      .def_ro("name", &Operation::name)
      .def_ro("inputs", &Operation::inputs)
      .def_ro("result", &Operation::result)
      .def_ro("on_device", &Operation::on_device);
  nanobind::class_<Evaluation>(module, "Evaluation")
      .def_ro("operations", &Evaluation::operations)
      .def_ro("allows_tf32", &Evaluation::allows_tf32)
      .def_ro("is_awaited", &Evaluation::is_awaited);
  nanobind::class_<Record>(module, "Record")
      .def_ro("evaluations", &Record::evaluations)
      .def_ro("fused", &Record::fused)
      .def_ro("traces", &Record::traces)
      .def_ro("drains", &Record::drains);
  module.def("start", start).def("take", take).def("stop", stop).def("is_running", is_running);
}

void bind_timeline(nanobind::module_ module) {
  using namespace mlx::timeline;
  nanobind::class_<Span>(module, "Span")
      .def_ro("is_wait", &Span::is_wait)
      .def_ro("payload", &Span::payload)
      .def_ro("step", &Span::step)
      .def_ro("start", &Span::start)
      .def_ro("seconds", &Span::seconds)
      .def_ro("operations", &Span::operations);
  module.def("start", start).def("stop", stop);
}

}  // namespace pomona::python
