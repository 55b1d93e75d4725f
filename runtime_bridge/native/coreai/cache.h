// The user's own cache of folders: extracted assets and bookmarks. Any number of processes may share it.
// The compiler's bundles are kept in the same folder, under the same locks, by compile_specs/coreai_cache.py.
#pragma once

#include <functional>
#include <optional>

#include "coreai/files.h"

namespace pomona::coreai::cache {

// A folder of the cache. Nothing evicts it while this object lives.
class Entry {
 public:
  explicit Entry(const fs::path& path);

  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
  Descriptor lock_;
};

using Test = std::function<bool(const fs::path&)>;

std::optional<Entry> find(const std::string& name, const Test& is_intact);

// If the entry is missing or damaged, `fill` writes into the empty folder that it is given.
Entry obtain(const std::string& name, const Test& is_intact, const std::function<void(const fs::path&)>& fill);

// Unless it is in use.
void remove(const std::string& name);

}  // namespace pomona::coreai::cache
