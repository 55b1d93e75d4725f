// Open, read and write files. A failure is a std::system_error.
#pragma once

#include <filesystem>
#include <utility>

#include "core/envelope.h"

namespace pomona::coreai {

namespace fs = std::filesystem;

// The result of a call to the system, unless it failed.
int64_t checked(int64_t result);

class Descriptor {
 public:
  Descriptor(const fs::path& path, int flags);
  Descriptor(Descriptor&& other) : number_(std::exchange(other.number_, -1)) {}
  ~Descriptor();

  int number() const { return number_; }

 private:
  int number_;
};

// A file's bytes. Being mapped, they do not count against an app's memory.
class MappedFile {
 public:
  explicit MappedFile(const fs::path& path);
  MappedFile(const MappedFile&) = delete;
  ~MappedFile();

  Bytes bytes() const { return bytes_; }

 private:
  Bytes bytes_;
};

// Makes the folders that lead to it too.
void write_file(const fs::path& path, Bytes data);

// Empty if it is not set.
std::string variable(const char* name);

}  // namespace pomona::coreai
