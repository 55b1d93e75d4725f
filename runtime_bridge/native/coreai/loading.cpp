#include "coreai/loading.h"

#include <algorithm>
#include <mutex>
#include <sstream>

#include "coreai/bookmarks.h"

namespace pomona::coreai {
namespace {

using Loaded = std::shared_ptr<const LoadedAsset>;

constexpr size_t kLongestProblem = 200;

// What this process has loaded. It is never destroyed, because a model may outlive main().
class LoadedAssets {
 public:
  static LoadedAssets& get() {
    static auto& known = *new LoadedAssets;
    return known;
  }

  Loaded find(const std::string& key) {
    std::lock_guard guard(lock_);
    auto found = assets_.find(key);
    return found == assets_.end() ? nullptr : found->second.lock();
  }

  void add(const std::string& key, const Loaded& loaded) {
    std::lock_guard guard(lock_);
    std::erase_if(assets_, [](const auto& entry) { return entry.second.expired(); });
    assets_[key] = loaded;
    if (loaded->name.ends_with(".aimodelc")) architecture_ = loaded->kind;
  }

  // That of the last bundle that loaded.
  std::string architecture() {
    std::lock_guard guard(lock_);
    return architecture_;
  }

 private:
  std::mutex lock_;
  std::map<std::string, std::weak_ptr<const LoadedAsset>> assets_;
  std::string architecture_;
};

std::string in_one_line(const std::string& text) {
  std::istringstream words(text);
  std::string line;
  for (std::string word; line.size() < kLongestProblem && words >> word;) line += (line.empty() ? "" : " ") + word;
  return line;
}

struct Loader {
  const std::vector<Asset>& assets;
  const Store* store;
  fs::path sidecar_dir;
  PomonaDevice device;
  std::string compute;
  bool expects_reshapes;

  // An asset whose partitions are partly static is still loaded once, as the first of them asks.
  std::string key(const Asset& asset) const { return asset.name + " " + compute; }

  Handle load(const Asset& asset, const fs::path& path, Array* bookmark = nullptr) const {
    const fs::path real = fs::canonical(path);  // Core AI fails on a path through a symbolic link.
    auto load_with = [&](const char* unit, bool reshapes) {
      return driver::load({real.c_str(), unit, asset.is_bundle(), reshapes, bookmark != nullptr},
                          [&](const PomonaArgument& given) {
                            if (bookmark) *bookmark = converted(array_of(given.array), "uint8");
                          });
    };
    try {
      return load_with(compute.c_str(), expects_reshapes);
    } catch (const DriverError&) {  // Some bundles are reported to load only with default options.
      if (!asset.is_bundle() || !device.is_system) throw;
      return load_with("default", false);
    }
  }

  // With a bookmark, the system's specialized model is the only copy beside the .pte.
  void load_inline(const Asset& asset, LoadedAsset& loaded) const {
    std::optional<Bookmark> bookmark;
    if (device.program) loaded.model = bookmark.emplace(device.program, key(asset)).resume();
    if (loaded.model) return;
    loaded.entry.emplace(extract(asset, store));
    Array data;
    loaded.model = load(asset, loaded.entry->path(), bookmark ? &data : nullptr);
    if (!data.data) return;
    bookmark->keep({static_cast<const uint8_t*>(data.data), data.nbytes()}, asset.size());
    loaded.entry.reset();
    cache::remove(asset.name);
  }

  // The .pte's own copy is checked even when the same asset is already loaded, so that damage always shows.
  Loaded open(const Asset& asset) const {
    fs::path sidecar = asset.in_sidecar ? find_sidecar(asset, sidecar_dir) : fs::path();
    if (!asset.in_sidecar) check_inline(asset, store);
    if (Loaded known = LoadedAssets::get().find(key(asset))) return known;
    auto loaded = std::make_shared<LoadedAsset>(LoadedAsset{asset.name, asset.kind()});
    if (asset.in_sidecar) {
      if (has_linked_parts(asset, sidecar)) sidecar = loaded->entry.emplace(copy_to_cache(asset, sidecar)).path();
      loaded->model = load(asset, sidecar);
    } else {
      load_inline(asset, *loaded);
    }
    LoadedAssets::get().add(key(asset), loaded);
    return loaded;
  }

  // Why it is not worth a try. Empty if it is.
  std::string mismatch(const Asset& asset) const {
    if (!asset.platform.empty() && asset.platform != device.platform) return "it is for " + asset.platform;
    if (asset.is_bundle() && device.architecture && asset.architecture != device.architecture) {
      return message("this chip is ", device.architecture);
    }
    return "";
  }

  void warn_of_portable(const std::vector<std::string>& missing) const {
    if (!missing.empty()) return driver::warn("Using the portable Core AI asset. " + missing[0]);
    std::vector<std::string> tried;
    for (const Asset& each : assets) {
      if (each.platform == device.platform) tried.push_back(each.kind());
    }
    if (tried.empty()) return;
    driver::warn(message("Using the portable Core AI asset: no bundle loads here (",
                         joined(tried, ", ", std::identity()), "). ",
                         device.is_system ? "Compile it for this chip." : "Bundles need macOS 27."));
  }

  Loaded best() const {
    std::vector<const Asset*> order;
    for (const Asset& each : assets) order.push_back(&each);
    std::ranges::stable_sort(order, {}, [likely = LoadedAssets::get().architecture()](const Asset* each) {
      return std::pair(!each->is_bundle(), each->architecture != likely);
    });
    std::string problems;
    std::vector<std::string> missing;
    for (const Asset* asset : order) {
      std::string problem = mismatch(*asset);
      try {
        if (problem.empty()) {
          Loaded loaded = open(*asset);
          if (!asset->is_bundle()) warn_of_portable(missing);
          return loaded;
        }
      } catch (const MissingSidecar& error) {
        problem = missing.emplace_back(error.what());
      } catch (const DriverError& error) {
        problem = in_one_line(error.what());
      }
      problems += "\n  " + asset->kind() + ": " + problem;
    }
    if (!missing.empty() && missing.size() == assets.size()) fail(missing.back());
    bool lacks_portable = std::ranges::all_of(assets, &Asset::is_bundle);
    fail("No Core AI asset loads on this machine. The file holds:", problems.empty() ? " nothing" : problems,
         lacks_portable ? "\nCompile it for this machine's architecture, or with keep_portable=True." : "");
  }
};

}  // namespace

Loaded load_asset(const Manifest& manifest, const Store* store, Session& session) {
  CoreAIUse& use = session.coreai;
  const PomonaDevice device = driver::device();
  const std::string compute = !device.is_system ? "cpu" : use.compute.empty() ? manifest.compute : use.compute;
  use.placements.emplace(device.is_system, compute);
  for (auto& [symbol, sizes] : manifest.listed_sizes()) use.listed_sizes[symbol] = std::move(sizes);
  if (std::ranges::all_of(manifest.variants, &std::string::empty, &Variant::function)) return nullptr;

  // The partitions of a file share its assets, and a load of one of them settles it for all.
  const std::string names = joined(manifest.assets, " ", [](const Asset& each) { return each.name; });
  Loader loader{manifest.assets, store, session.sidecar_dir, device, compute, manifest.is_dynamic()};
  if (auto kind = use.assets.find(names); kind != use.assets.end()) {
    for (const Asset& each : manifest.assets) {
      if (Loaded known = LoadedAssets::get().find(loader.key(each)); known && known->kind == kind->second) return known;
    }
  }
  Loaded loaded = loader.best();
  use.assets[names] = loaded->kind;
  return loaded;
}

}  // namespace pomona::coreai
