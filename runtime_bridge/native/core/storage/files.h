// Open, read and write files. A failure is a std::system_error.
#pragma once

#include <filesystem>
#include <functional>
#include <utility>

#include "core/envelope.h"

namespace pomona {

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

// Passes on a file's bytes, a few at a time.
void read_file(const fs::path& path, const std::function<void(Bytes)>& take);

// Makes the file, and the folders that lead to it, if they are missing.
void append_to_file(const fs::path& path, Bytes data);

// Empty if it is not set.
std::string variable(const char* name);

}  // namespace pomona
