#include "coreai/assets.h"

#include <algorithm>

#include "core/data_file.h"
#include "coreai/sha256.h"

namespace pomona::coreai {
namespace {

constexpr const char* kSidecarVariable = "COREAI_SIDECAR_DIR";

// How `folder` differs from `asset`. Empty if it has all of its files.
std::string difference(const Asset& asset, const fs::path& folder) {
  for (const auto& [name, blob] : asset.files) {
    if (!fs::is_regular_file(folder / name)) return name + " is missing";
    MappedFile file(folder / name);
    if (file.bytes().size() != blob.size) {
      return message(name, " has ", file.bytes().size(), " bytes in place of ", blob.size);
    }
    if (sha256(file.bytes()) != blob.sha256) return "the checksum of " + name + " does not match";
  }
  return "";
}

}  // namespace

et::FreeableBuffer fetch(const Store* store, const Blob& blob, const std::string& what) {
  auto data = store ? store->get_data("pomona.coreai." + blob.sha256) : et::Error::NotFound;
  if (!data.ok()) fail("The .pte is damaged: it does not hold ", what, ".");
  if (data->size() != blob.size) {
    fail("The .pte is damaged: ", what, " is truncated, with ", data->size(), " of ", blob.size, " bytes.");
  }
  if (sha256(bytes_of(*data)) != blob.sha256) fail("The .pte is damaged: the checksum of ", what, " does not match.");
  return std::move(*data);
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

InlineAsset::InlineAsset(const Asset& asset, const Store* store) : name_(asset.name) {
  for (const auto& [name, blob] : asset.files) files_.emplace(name, fetch(store, blob, name + " of " + name_));
}

cache::Entry InlineAsset::extract() const {
  auto is_intact = [&](const fs::path& folder) {
    return std::ranges::all_of(files_, [&](const auto& file) {
      const fs::path path = folder / file.first;
      return fs::is_regular_file(path) && std::ranges::equal(MappedFile(path).bytes(), bytes_of(file.second));
    });
  };
  return cache::obtain(name_, is_intact, [&](const fs::path& folder) {
    for (const auto& [name, data] : files_) write_file(folder / name, bytes_of(data));
  });
}

}  // namespace pomona::coreai
