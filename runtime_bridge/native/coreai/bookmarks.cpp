// Bookmarks are no entries of pomona's cache: any process may evict those, but only the program that made a bookmark
// can delete the model that it names.

#include "coreai/bookmarks.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <mutex>

#include "core/storage/cache.h"
#include "coreai/sha256.h"

namespace pomona::coreai {
namespace {

// A bookmark's file holds the size of its model, and then the system's data.
struct Stored {
  uint64_t model_size = 0;
  std::vector<uint8_t> data;

  // Empty if the file is missing.
  explicit Stored(const fs::path& path) {
    try {
      read_file(path, [&](Bytes piece) { data.insert(data.end(), piece.begin(), piece.end()); });
    } catch (const std::system_error&) {
      data.clear();
    }
    data.resize(std::max(data.size(), sizeof model_size));
    std::memcpy(&model_size, data.data(), sizeof model_size);
    data.erase(data.begin(), data.begin() + sizeof model_size);
  }
};

// False if the system declines, as it does while a process has the model loaded.
bool try_forget(Bytes bookmark) try {
  if (!bookmark.empty()) driver::forget(bookmark);
  return true;
} catch (const DriverError&) {
  return false;
}

void evict_besides(const fs::path& newest) {
  std::vector<std::pair<fs::file_time_type, fs::path>> others;
  uint64_t total = 0;
  for (const auto& entry : fs::directory_iterator(newest.parent_path())) {
    if (entry.path().extension() != newest.extension()) continue;
    total += Stored(entry.path()).model_size;
    std::error_code gone;  // Another process of the program may be evicting too.
    if (entry.path() != newest) others.emplace_back(entry.last_write_time(gone), entry.path());
  }
  std::ranges::sort(others);
  for (const auto& [used, path] : others) {
    if (total <= cache::size_limit()) return;
    const Stored stored(path);
    if (try_forget(stored.data) && fs::remove(path)) total -= stored.model_size;
  }
}

}  // namespace

Bookmark::Bookmark(const std::string& program, const std::string& key)
    : path_(cache::root().parent_path() / "bookmarks" / short_digest(program) / (short_digest(key) + ".bookmark")) {}

Handle Bookmark::resume() const {
  const Stored stored(path_);
  if (stored.data.empty()) return nullptr;
  try {
    Handle model = driver::resume(stored.data);
    std::error_code ignored;
    fs::last_write_time(path_, fs::file_time_type::clock::now(), ignored);
    return model;
  } catch (const DriverError&) {  // The system may still hold what it can no longer load, as after an update of the OS.
    try_forget(stored.data);
    return nullptr;
  }
}

void Bookmark::keep(Bytes data, uint64_t model_size) const try {
  static std::mutex lock;  // The threads of a process share a scratch file.
  std::lock_guard guard(lock);
  const fs::path scratch = path_.parent_path() / message(getpid(), ".tmp");
  fs::create_directories(path_.parent_path());
  fs::permissions(path_.parent_path(), fs::perms::owner_all);
  fs::remove(scratch);
  append_to_file(scratch, {reinterpret_cast<const uint8_t*>(&model_size), sizeof model_size});
  append_to_file(scratch, data);
  fs::rename(scratch, path_);
  evict_besides(path_);
} catch (const std::system_error& error) {
  fail("A bookmark cannot be written to ", path_.parent_path().string(), ": ", error.code().message(), ".");
}

}  // namespace pomona::coreai
