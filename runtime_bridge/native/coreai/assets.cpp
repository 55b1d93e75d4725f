#include "coreai/assets.h"

#include <algorithm>
#include <cstring>
#include <fstream>

#include "core/data_file.h"
#include "coreai/sha256.h"

namespace pomona::coreai {
namespace {

constexpr const char* kSidecarVariable = "COREAI_SIDECAR_DIR";

// How `folder` differs from `asset`. Empty if it has all of its files.
std::string difference(const Asset& asset, const fs::path& folder) {
  for (const auto& [name, blob] : asset.files) {
    if (!fs::is_regular_file(folder / name)) return name + " is missing";
    const fs::path path = folder / name;
    if (size_t size = fs::file_size(path); size != blob.size) {
      return message(name, " has ", size, " bytes in place of ", blob.size);
    }
    if (sha256([&](const Take& take) { read_file(path, take); }) != blob.sha256) {
      return "the checksum of " + name + " does not match";
    }
  }
  return "";
}

void read_whole(const Store* store, const Blob& blob, const std::string& what,
                const std::function<void(Bytes, size_t)>& take) {
  size_t found = store ? read_pieces(*store, "pomona.coreai." + blob.sha256, blob.size, take) : 0;
  if (found == blob.size) return;
  if (!found) fail("The .pte is damaged: it does not hold ", what, ".");
  fail("The .pte is damaged: ", what, " is truncated, with ", found, " of ", blob.size, " bytes.");
}

}  // namespace

void fetch(const Store* store, const Blob& blob, const std::string& what,
           const std::function<void(Bytes, size_t)>& take) {
  auto read = [&](const Take& hash) {
    read_whole(store, blob, what, [&](Bytes piece, size_t at) {
      hash(piece);
      take(piece, at);
    });
  };
  if (sha256(read) != blob.sha256) fail("The .pte is damaged: the checksum of ", what, " does not match.");
}

fs::path find_sidecar(const Asset& asset, const fs::path& folder) {
  const fs::path place = folder.empty() ? fs::path(variable(kSidecarVariable)) : folder;
  if (place.empty()) {
    throw MissingSidecar(message("The sidecar \"", asset.name,
                                 "\" cannot be found, because ExecuTorch does not say where the .pte is. "
                                 "Use pomona.load, or set ",
                                 kSidecarVariable, "."));
  }
  const fs::path path = fs::absolute(place) / asset.name;
  try {
    if (!fs::is_directory(path)) {
      throw MissingSidecar(message("The sidecar \"", asset.name, "\" is not in ", path.parent_path().string(),
                                   ". Copy it beside the .pte, or pass sidecar_dir=."));
    }
    std::string wrong = difference(asset, path);
    if (wrong.empty()) return path;
    fail("The sidecar ", path.string(), " has been changed, or belongs to another model: ", wrong, ".");
  } catch (const std::system_error& error) {
    fail("The sidecar ", path.string(), " cannot be read: ", error.code().message(), ".");
  }
}

bool has_linked_parts(const Asset& asset, const fs::path& sidecar) {
  const fs::path real = fs::canonical(sidecar);
  auto is_linked = [&](const auto& file) { return fs::canonical(real / file.first) != real / file.first; };
  return real.filename() != asset.name || std::ranges::any_of(asset.files, is_linked);
}

cache::Entry copy_to_cache(const Asset& asset, const fs::path& sidecar) {
  auto is_intact = [&](const fs::path& folder) { return difference(asset, folder).empty(); };
  return cache::obtain(asset.name, is_intact, [&](const fs::path& folder) {
    for (const auto& [name, blob] : asset.files) {
      fs::create_directories((folder / name).parent_path());
      fs::copy_file(sidecar / name, folder / name);
    }
  });
}

void check_inline(const Asset& asset, const Store* store) {
  for (const auto& [name, blob] : asset.files) fetch(store, blob, name + " of " + asset.name, [](Bytes, size_t) {});
}

// Comparing the bytes takes less time than a second checksum.
cache::Entry extract(const Asset& asset, const Store* store) {
  auto is_intact = [&](const fs::path& folder) {
    return std::ranges::all_of(asset.files, [&](const auto& entry) {
      const fs::path path = folder / entry.first;
      if (!fs::is_regular_file(path) || fs::file_size(path) != entry.second.size) return false;
      std::ifstream file(path, std::ios::binary);
      std::vector<char> kept;
      bool is_same = true;
      read_whole(store, entry.second, entry.first, [&](Bytes piece, size_t) {
        kept.resize(piece.size());
        is_same =
            is_same && file.read(kept.data(), kept.size()) && !std::memcmp(kept.data(), piece.data(), kept.size());
      });
      return is_same;
    });
  };
  return cache::obtain(asset.name, is_intact, [&](const fs::path& folder) {
    for (const auto& [name, blob] : asset.files) {
      const fs::path path = folder / name;
      append_to_file(path, {});
      read_whole(store, blob, name, [&](Bytes piece, size_t) { append_to_file(path, piece); });
    }
  });
}

}  // namespace pomona::coreai
