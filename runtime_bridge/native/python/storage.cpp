#include "python/storage.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "core/storage/cache.h"
#include "core/storage/checksums.h"
#include "coreai/manifest.h"
#include "python/values.h"

namespace pomona::python {

void bind_storage(nb::module_ module) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  module.def("verify_checksum", verify_checksum, Unlocked());
  module.def("validate_manifest", [](nb::bytes payload) { coreai::Manifest::from_bytes(bytes_of(payload)); });

  nb::module_ folders = module.def_submodule("cache");
  nb::class_<cache::Entry>(folders, "Entry").def_prop_ro("path", &cache::Entry::path);
  folders.def("root", cache::root);
  folders.def("find", cache::find, Unlocked());
  folders.def("obtain", cache::obtain, Unlocked());
}

}  // namespace pomona::python
