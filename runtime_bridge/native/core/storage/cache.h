// The user's own cache of folders: exported models, compiled bundles and extracted assets. Processes may share it.
#pragma once

#include <functional>
#include <optional>

#include "core/storage/files.h"

namespace pomona::cache {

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
using Fill = std::function<void(const fs::path&)>;

fs::path root();
uint64_t size_limit();  // In bytes.

std::optional<Entry> find(const std::string& name, const Test& is_intact);

// If the entry is missing or damaged, `fill` writes into the empty folder that it is given. It may take long,
// and use the cache itself: only those who ask for the same name wait for it.
Entry obtain(const std::string& name, const Test& is_intact, const Fill& fill);

// Unless it is in use.
void remove(const std::string& name);

}  // namespace pomona::cache
