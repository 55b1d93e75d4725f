#include "core/storage/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <vector>

namespace pomona {

int64_t checked(int64_t result) {
  if (result < 0) throw std::system_error(errno, std::generic_category());
  return result;
}

Descriptor::Descriptor(const fs::path& path, int flags)
    : number_(int(checked(open(path.c_str(), flags | O_CLOEXEC, 0666)))) {}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

void read_file(const fs::path& path, const std::function<void(Bytes)>& take) {
  Descriptor file(path, O_RDONLY);
  std::vector<uint8_t> buffer(1 << 18);
  while (size_t size = checked(read(file.number(), buffer.data(), buffer.size()))) take({buffer.data(), size});
}

void append_to_file(const fs::path& path, Bytes data) {
  constexpr size_t kPiece = 1 << 30;  // macOS refuses a write of 2 GB.
  fs::create_directories(path.parent_path());
  Descriptor file(path, O_WRONLY | O_CREAT | O_APPEND);
  while (!data.empty()) data = data.subspan(checked(write(file.number(), data.data(), std::min(data.size(), kPiece))));
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

}  // namespace pomona
