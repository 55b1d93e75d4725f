// The error that the backends raise on purpose.
#pragma once

#include <sstream>
#include <stdexcept>

namespace pomona {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

}  // namespace pomona
