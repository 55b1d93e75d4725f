// The bytes of an asset, checked: in the .pte, in a sidecar, or extracted to the cache.
#pragma once

#include <executorch/runtime/core/named_data_map.h>

#include "core/error.h"
#include "coreai/cache.h"
#include "coreai/manifest.h"

namespace pomona::coreai {

using Store = executorch::runtime::NamedDataMap;

// A sidecar is not in the folder where it was looked for.
struct MissingSidecar : Error {
  using Error::Error;
};

// `store` may be null.
executorch::runtime::FreeableBuffer fetch(const Store* store, const Blob& blob, const std::string& what);

// With an empty `folder`, it is looked up where the environment says.
fs::path find_sidecar(const Asset& asset, const fs::path& folder);

// The files of an asset that is inside the .pte.
class InlineAsset {
 public:
  InlineAsset(const Asset& asset, const Store* store);

  // Core AI loads only from disk.
  cache::Entry extract() const;

 private:
  std::string name_;
  std::map<std::string, executorch::runtime::FreeableBuffer> files_;
};

}  // namespace pomona::coreai
