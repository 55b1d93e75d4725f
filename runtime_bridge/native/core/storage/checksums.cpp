#include "core/storage/checksums.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <future>
#include <optional>
#include <thread>

#include "core/document.h"
#include "core/error.h"
#include "core/storage/files.h"

namespace pomona {
namespace {

constexpr uint32_t kNewestVersion = 1;
constexpr uint64_t kBufferSize = 256 << 10, kBytesPerThread = 16 << 20, kLongestTable = 64 << 20;

struct Range {
  uint64_t offset, size;
  uint32_t checksum;
};

class File {
 public:
  explicit File(const fs::path& path) : file_(path, O_RDONLY), size_(checked(lseek(file_.number(), 0, SEEK_END))) {}

  uint64_t size() const { return size_; }

  // False if the file ends before the last byte.
  bool read(uint64_t offset, void* into, uint64_t size) const {
    if (offset > size_ || size > size_ - offset) return false;
    return uint64_t(checked(pread(file_.number(), into, size, offset))) == size;
  }

  template <typename T>
  std::optional<T> read(uint64_t offset) const {
    T value;
    return read(offset, &value, sizeof value) ? std::optional(value) : std::nullopt;
  }

  bool has_magic(uint64_t offset, std::string_view magic) const {
    char found[4];
    return read(offset, found, sizeof found) && magic == std::string_view(found, sizeof found);
  }

 private:
  Descriptor file_;
  uint64_t size_;
};

// Where ExecuTorch's extended header says that the data ends. A .pte with no segments has no such header.
std::optional<uint64_t> declared_size(const File& file) {
  auto end_of_segments = [&](uint64_t field) -> std::optional<uint64_t> {
    auto base = file.read<uint64_t>(field), size = file.read<uint64_t>(field + 8);
    return base && size ? std::optional(*base + *size) : std::nullopt;
  };
  if (file.has_magic(8, "FH01")) return end_of_segments(32);
  if (file.has_magic(8, "eh00") && file.read<uint32_t>(12) >= 32u) return end_of_segments(24);
  return std::nullopt;
}

[[noreturn]] void fail_damaged(const std::string& subject, const std::string& how) {
  fail(subject, " is damaged or was changed: ", how, ". Copy or export it again.");
}

// Empty if the file has no checksum.
std::vector<Range> read_ranges(const File& file, const std::string& subject) {
  const uint64_t end = file.size();
  if (file.has_magic(end - 4, "PSUM")) {
    const uint64_t length = file.read<uint32_t>(end - 8).value_or(0);
    std::vector<uint8_t> table(std::min(length, kLongestTable));
    if (!file.read(end - 8 - length, table.data(), table.size())) table.clear();
    std::vector<Range> ranges;
    auto read_range = [](const Node& node) {
      std::vector<Node> parts = node.items(3);
      return Range{parts[0].index(SIZE_MAX / 2), parts[1].index(SIZE_MAX / 2), uint32_t(parts[2].integer())};
    };
    try {
      read_document(table, "checksum table", "PSUM", kNewestVersion,
                    [&](const Node& body, uint32_t) { ranges = body.each(read_range); });
    } catch (const Error& error) {
      fail(subject, " is damaged or was changed, or comes from a newer pomona. ", error.what());
    }
    return ranges;
  }
  if (file.has_magic(end - 12, "PIDX")) {  // A .ptd of pomona 0.3, whose checksum covers the index.
    return {{0, *file.read<uint32_t>(end - 8), *file.read<uint32_t>(end - 4)}};
  }
  // Damage at the end of a file takes the table with it, but leaves the file longer than its header says.
  const uint64_t declared = declared_size(file).value_or(end);
  if (end < declared) fail(subject, " is truncated: it has ", end, " of ", declared, " bytes.");
  if (end > declared) fail_damaged(subject, "the checksum table at its end is missing or truncated");
  return {};
}

bool matches(const File& file, const Range& range, std::span<uint8_t> buffer) {
  uint32_t checksum = 0;
  for (uint64_t done = 0; done < range.size; done += buffer.size()) {
    auto piece = buffer.first(std::min<uint64_t>(buffer.size(), range.size - done));
    if (!file.read(range.offset + done, piece.data(), piece.size())) return false;
    checksum = crc32(piece, checksum);
  }
  return checksum == range.checksum;
}

}  // namespace

void verify_checksum(const fs::path& path, const std::string& subject) try {
  const File file(path);
  const std::vector<Range> ranges = read_ranges(file, subject);
  uint64_t total = 0;
  for (const Range& range : ranges) total += range.size;

  // Weights outside a delegate can be large, so several threads share the ranges.
  std::atomic<size_t> next = 0;
  auto verify_rest = [&] {
    std::vector<uint8_t> buffer(std::min(kBufferSize, file.size()));
    for (size_t i = next++; i < ranges.size(); i = next++) {
      if (matches(file, ranges[i], buffer)) continue;
      fail_damaged(subject, message("bytes ", ranges[i].offset, " to ", ranges[i].offset + ranges[i].size,
                                    " do not match their checksum"));
    }
  };
  std::vector<std::future<void>> workers;
  while (workers.size() + 1 < std::min<uint64_t>(total / kBytesPerThread, std::thread::hardware_concurrency())) {
    workers.push_back(std::async(std::launch::async, verify_rest));
  }
  verify_rest();
  for (auto& worker : workers) worker.get();
} catch (const std::system_error& error) {
  fail(subject, " cannot be read: ", error.code().message(), ".");
}

}  // namespace pomona
