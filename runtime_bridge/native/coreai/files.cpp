#include "coreai/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <system_error>

namespace pomona::coreai {

int64_t checked(int64_t result) {
  if (result < 0) throw std::system_error(errno, std::generic_category());
  return result;
}

Descriptor::Descriptor(const fs::path& path, int flags)
    : number_(int(checked(open(path.c_str(), flags | O_CLOEXEC, 0666)))) {}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

MappedFile::MappedFile(const fs::path& path) {
  Descriptor file(path, O_RDONLY);
  size_t size = checked(lseek(file.number(), 0, SEEK_END));
  if (!size) return;
  void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (start == MAP_FAILED) checked(-1);
  bytes_ = {static_cast<const uint8_t*>(start), size};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<uint8_t*>(bytes_.data()), bytes_.size());
}

void write_file(const fs::path& path, Bytes data) {
  constexpr size_t kPiece = 1 << 30;  // macOS refuses a write of 2 GB.
  fs::create_directories(path.parent_path());
  Descriptor file(path, O_WRONLY | O_CREAT | O_TRUNC);
  while (!data.empty()) data = data.subspan(checked(write(file.number(), data.data(), std::min(data.size(), kPiece))));
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

}  // namespace pomona::coreai
