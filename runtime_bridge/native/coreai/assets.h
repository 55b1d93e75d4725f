// The bytes of an asset, checked: in the .pte, in a sidecar, or extracted to the cache.
#pragma once

#include <executorch/runtime/core/named_data_map.h>

#include "core/error.h"
#include "core/storage/cache.h"
#include "coreai/manifest.h"

namespace pomona::coreai {

using Store = executorch::runtime::NamedDataMap;

// A sidecar is not in the folder where it was looked for.
struct MissingSidecar : Error {
  using Error::Error;
};

// `take` gets each piece and its place. `store` may be null.
void fetch(const Store* store, const Blob& blob, const std::string& what,
           const std::function<void(Bytes, size_t)>& take);

// With an empty `folder`, it is looked up where the environment says.
fs::path find_sidecar(const Asset& asset, const fs::path& folder);

// Whether a sidecar still has a link, or loses its name, once the links that lead to it are resolved. Hugging Face's
// cache links each file.
bool has_linked_parts(const Asset& asset, const fs::path& sidecar);

// A copy of a checked sidecar, with no links.
cache::Entry copy_to_cache(const Asset& asset, const fs::path& sidecar);

// For an asset that is inside the .pte.
void check_inline(const Asset& asset, const Store* store);

// Core AI loads only from disk. The asset has been checked.
cache::Entry extract(const Asset& asset, const Store* store);

}  // namespace pomona::coreai
