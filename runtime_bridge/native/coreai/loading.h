// Chooses the asset that runs on this machine, and loads it.
#pragma once

#include "core/session.h"
#include "coreai/assets.h"
#include "coreai/driver.h"

namespace pomona::coreai {

// A model that stays loaded, and on disk, for as long as an engine refers to it. It holds no state.
struct LoadedAsset {
  std::string name, kind;
  std::optional<cache::Entry> entry = {};
  Handle model = {};
};

// The bundle that loads on this machine, or else the portable asset. Null if the manifest needs none.
// `session` says where the sidecars are and which compute unit is wanted, and is told what was loaded.
std::shared_ptr<const LoadedAsset> load_asset(const Manifest& manifest, const Store* store, Session& session);

}  // namespace pomona::coreai
