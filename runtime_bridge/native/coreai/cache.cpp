#include "coreai/cache.h"

#include <fcntl.h>
#include <pwd.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <charconv>
#include <tuple>

#include "core/process.h"
#include "core/values.h"

namespace pomona::coreai::cache {
namespace {

constexpr const char *kFolderVariable = "POMONA_CACHE_DIR", *kSizeVariable = "POMONA_CACHE_SIZE";
constexpr const char* kStaging = ".staging";
constexpr uint64_t kDefaultSize = uint64_t{8} << 30;
constexpr useconds_t kRetryMicroseconds = 5000;
#ifdef __APPLE__
constexpr const char* kUsualFolder = "Library/Caches";  // In an app, the home folder is its container.
#else
constexpr const char* kUsualFolder = ".cache";
#endif

fs::path root() {
  if (std::string given = variable(kFolderVariable); !given.empty()) return fs::absolute(given) / "coreai";
  fs::path caches = variable("XDG_CACHE_HOME"), home = variable("HOME");
  if (caches.empty() && home.empty()) {
    const passwd* user = getpwuid(getuid());
    if (!user) fail("There is no home folder for the cache. Set ", kFolderVariable, " to a folder.");
    home = user->pw_dir;
  }
  return fs::absolute(caches.empty() ? home / kUsualFolder : caches) / "pomona" / "coreai";
}

uint64_t size_limit() {
  const std::string given = variable(kSizeVariable);
  if (given.empty()) return kDefaultSize;
  std::string text = given;
  std::ranges::transform(text, text.begin(), [](unsigned char each) { return std::toupper(each); });
  text.erase(0, text.find_first_not_of(" \t\r\n")).erase(text.find_last_not_of(" \t\r\n") + 1);
  if (text.ends_with('B')) text.pop_back();
  size_t unit = text.empty() ? 0 : std::string_view("KMG").find(text.back()) + 1;
  if (unit) text.pop_back();
  uint64_t count = UINT64_MAX;
  if (text.empty() || std::from_chars(text.data(), text.data() + text.size(), count).ptr != text.data() + text.size()) {
    fail(kSizeVariable, " must be a size such as 500M or 8G, not ", written(given), ".");
  }
  return std::min(count, UINT64_MAX >> 10 * unit) << 10 * unit;
}

Descriptor open_folder(const fs::path& path) { return {path, O_RDONLY | O_DIRECTORY}; }

bool try_lock(const Descriptor& folder) {
  if (flock(folder.number(), LOCK_EX | LOCK_NB) == 0) return true;
  if (errno != EWOULDBLOCK) checked(-1);
  return false;
}

// Where an entry is made, and where one is dropped, so that none is ever seen in part.
class Staging {
 public:
  explicit Staging(const fs::path& folder) : path(folder / kStaging) {
    clear();  // What a process left that was killed half-way.
    fs::create_directory(path);
  }
  ~Staging() { clear(); }

  // Unless it is in use.
  bool drop(const fs::path& entry) const {
    Descriptor lock = open_folder(entry);
    if (!try_lock(lock)) return false;
    fs::rename(entry, path / ("old-" + entry.filename().string()));
    return true;
  }

  const fs::path path;

 private:
  void clear() const {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }
};

// Gives `work` the cache's folder, to this thread alone. The system drops the lock of a process that is killed.
template <typename Work>
auto locked(Work work) {
  const fs::path folder = root();
  try {
    fs::create_directories(folder);
    Descriptor lock = open_folder(folder);
    struct stat status;
    checked(fstat(lock.number(), &status));
    if (status.st_uid != getuid()) {
      fail("The cache ", folder.string(), " belongs to another user. Set ", kFolderVariable, " to your own.");
    }
    if (status.st_mode & 0077) checked(fchmod(lock.number(), 0700));
    for (; !try_lock(lock); usleep(kRetryMicroseconds)) check_interruption();
    return work(folder);
  } catch (const std::system_error& error) {
    fail("The cache ", folder.string(), " cannot be used: ", error.code().message(), ". Set ", kFolderVariable,
         " to another folder.");
  }
}

// Drops the entries that were used longest ago, and are not in use, until the rest fit.
void evict(const fs::path& folder, const Staging& staging, uint64_t limit) {
  std::vector<std::tuple<fs::file_time_type, fs::path, uint64_t>> entries;
  uint64_t total = 0;
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (!entry.is_directory() || entry.path() == staging.path) continue;
    uint64_t size = 0;
    for (const auto& file : fs::recursive_directory_iterator(entry))
      size += file.is_regular_file() ? file.file_size() : 0;
    entries.emplace_back(entry.last_write_time(), entry.path(), size);
    total += size;
  }
  std::ranges::sort(entries);
  for (const auto& [used, path, size] : entries) {
    if (total > limit && staging.drop(path)) total -= size;
  }
}

std::optional<Entry> found(const fs::path& path, const Test& is_intact) {
  if (!fs::is_directory(path) || !is_intact(path)) return std::nullopt;
  return Entry(path);
}

}  // namespace

Entry::Entry(const fs::path& path) : path_(path), lock_(open_folder(path)) {
  checked(flock(lock_.number(), LOCK_SH));
  checked(futimens(lock_.number(), nullptr));
}

std::optional<Entry> find(const std::string& name, const Test& is_intact) {
  return locked([&](const fs::path& folder) { return found(folder / name, is_intact); });
}

Entry obtain(const std::string& name, const Test& is_intact, const std::function<void(const fs::path&)>& fill) {
  const uint64_t limit = size_limit();
  return locked([&](const fs::path& folder) -> Entry {
    const fs::path path = folder / name;
    if (auto entry = found(path, is_intact)) return std::move(*entry);
    Staging staging(folder);
    fs::create_directory(staging.path / name);
    fill(staging.path / name);
    if (fs::exists(fs::symlink_status(path))) fs::rename(path, staging.path / "damaged");
    fs::rename(staging.path / name, path);
    Entry entry(path);
    evict(folder, staging, limit);
    return entry;
  });
}

void remove(const std::string& name) {
  locked(
      [&](const fs::path& folder) { return fs::is_directory(folder / name) && Staging(folder).drop(folder / name); });
}

}  // namespace pomona::coreai::cache
