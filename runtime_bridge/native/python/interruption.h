// Carries Ctrl-C and its like through ExecuTorch, which passes on nothing but an error code.
#pragma once

#include <nanobind/nanobind.h>

#include "core/error.h"
#include "core/session.h"

namespace pomona::python {

// Fails the call, so that its caller gets `error`, which is the exception being handled.
[[noreturn]] inline void interrupt(const nanobind::python_error& error) {
  if (Session* session = Session::current()) {
    session->interruption = std::current_exception();
  } else if (error.matches(PyExc_KeyboardInterrupt)) {
    PyErr_SetInterrupt();  // Raised again once Python has control.
  }
  fail("The call was interrupted.");
}

// Runs Python's signal handlers, and ends a daemon thread's call when Python is ending.
inline void check_signals() {
  nanobind::gil_scoped_acquire gil;
  try {
    if (PyErr_CheckSignals()) throw nanobind::python_error();
    nanobind::module_::import_("pomona.runtime_bridge.shutdown").attr("check")();
  } catch (const nanobind::python_error& error) {
    interrupt(error);
  }
}

}  // namespace pomona::python
