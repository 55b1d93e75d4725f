#include "core/storage/cache.h"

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
#include <vector>

#include "core/error.h"
#include "core/session.h"
#include "core/values.h"

namespace pomona::cache {
namespace {

constexpr const char *kFolderVariable = "POMONA_CACHE_DIR", *kSizeVariable = "POMONA_CACHE_SIZE";
constexpr std::string_view kStagingPrefix = ".staging";
constexpr uint64_t kDefaultSize = uint64_t{8} << 30;
constexpr useconds_t kRetryMicroseconds = 5000;
#ifdef __APPLE__
constexpr const char* kUsualFolder = "Library/Caches";  // In an app, the home folder is its container.
#else
constexpr const char* kUsualFolder = ".cache";
#endif

Descriptor open_folder(const fs::path& path) { return {path, O_RDONLY | O_DIRECTORY}; }

// All at once, so that the caller may move them.
std::vector<fs::path> children(const fs::path& folder) {
  return {fs::directory_iterator(folder), fs::directory_iterator()};
}

bool try_lock(const Descriptor& folder) {
  if (flock(folder.number(), LOCK_EX | LOCK_NB) == 0) return true;
  if (errno != EWOULDBLOCK) checked(-1);
  return false;
}

// The whole cache, to this thread alone, for as long as renaming takes. The system drops a killed process's locks.
Descriptor lock_cache(const fs::path& folder) {
  fs::create_directories(folder);
  Descriptor lock = open_folder(folder);
  struct stat status;
  checked(fstat(lock.number(), &status));
  if (status.st_uid != getuid()) {
    fail("The cache ", folder.string(), " belongs to another user. Set ", kFolderVariable, " to your own.");
  }
  if (status.st_mode & 0077) checked(fchmod(lock.number(), 0700));
  while (flock(lock.number(), LOCK_EX)) {
    if (errno != EINTR) checked(-1);
  }
  return lock;
}

// A scratch folder for one name, which one thread at a time holds. Entries are written in it, and moved into it to be
// deleted, so that none is ever seen in part.
class Staging {
 public:
  Staging(const fs::path& folder, const std::string& name) : path(folder / message(kStagingPrefix, "-", name)) {
    for (; !try_claim(); usleep(kRetryMicroseconds)) check_interruption_in_wait();
    clear();  // What a process left that was killed half-way.
  }

  ~Staging() {
    try {
      clear();
      Descriptor cache = lock_cache(path.parent_path());
      fs::remove(path);
    } catch (const std::exception&) {  // The next eviction removes it.
    }
  }

  // Unless it is in use. The caller holds the cache's lock.
  bool drop(const fs::path& entry) const {
    Descriptor lock = open_folder(entry);
    if (!try_lock(lock)) return false;
    fs::rename(entry, path / ("old-" + entry.filename().string()));
    return true;
  }

  const fs::path path;

 private:
  bool try_claim() {
    Descriptor cache = lock_cache(path.parent_path());
    fs::create_directory(path);
    return try_lock(lock_.emplace(open_folder(path)));
  }

  void clear() const {
    for (const fs::path& each : children(path)) fs::remove_all(each);
  }

  std::optional<Descriptor> lock_;
};

// Drops what killed processes left, and then the entries that were used longest ago until the rest fit.
void evict(const fs::path& folder, const Staging& staging, uint64_t limit) {
  std::vector<std::tuple<fs::file_time_type, fs::path, uint64_t>> entries;
  uint64_t total = 0;
  for (const fs::path& entry : children(folder)) {
    if (!fs::is_directory(entry)) continue;
    if (entry.filename().string().starts_with(kStagingPrefix)) {
      staging.drop(entry);
      continue;
    }
    uint64_t size = 0;
    for (const auto& file : fs::recursive_directory_iterator(entry)) {
      size += file.is_regular_file() ? file.file_size() : 0;
    }
    entries.emplace_back(fs::last_write_time(entry), entry, size);
    total += size;
  }
  std::ranges::sort(entries);
  for (const auto& [used, path, size] : entries) {
    if (total > limit && staging.drop(path)) total -= size;
  }
}

// Gives `work` the cache's folder, and explains the errors of the system.
template <typename Work>
auto in_cache(const std::string& name, Work work) {
  if (name.empty() || name.starts_with('.') || name.find_first_of(std::string_view("/\0", 2)) != name.npos) {
    fail(written(name), " cannot name an entry of the cache.");
  }
  const fs::path folder = root();
  try {
    return work(folder);
  } catch (const std::system_error& error) {
    fail("The cache ", folder.string(), " cannot be used: ", error.code().message(), ". Set ", kFolderVariable,
         " to another folder.");
  }
}

}  // namespace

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

Entry::Entry(const fs::path& path) : path_(path), lock_(open_folder(path)) {
  checked(flock(lock_.number(), LOCK_SH));
  checked(futimens(lock_.number(), nullptr));
}

std::optional<Entry> find(const std::string& name, const Test& is_intact) {
  return in_cache(name, [&](const fs::path& folder) {
    std::optional<Entry> entry;
    if (Descriptor cache = lock_cache(folder); fs::is_directory(folder / name)) entry.emplace(folder / name);
    if (entry && !is_intact(entry->path())) entry.reset();
    return entry;
  });
}

Entry obtain(const std::string& name, const Test& is_intact, const Fill& fill) {
  const uint64_t limit = size_limit();
  if (auto entry = find(name, is_intact)) return std::move(*entry);
  return in_cache(name, [&](const fs::path& folder) -> Entry {
    const Staging staging(folder, name);
    if (auto entry = find(name, is_intact)) return std::move(*entry);  // Whoever held the name may have written it.
    const fs::path path = folder / name, fresh = staging.path / "new";
    fs::create_directory(fresh);
    fill(fresh);
    Descriptor cache = lock_cache(folder);
    if (fs::exists(fs::symlink_status(path))) fs::rename(path, staging.path / "damaged");
    fs::rename(fresh, path);
    Entry entry(path);
    evict(folder, staging, limit);
    return entry;
  });
}

void remove(const std::string& name) {
  in_cache(name, [&](const fs::path& folder) {
    const Staging staging(folder, name);
    Descriptor cache = lock_cache(folder);
    if (fs::is_directory(folder / name)) staging.drop(folder / name);
  });
}

}  // namespace pomona::cache
