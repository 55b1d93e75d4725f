// The error that the backends raise on purpose.
#pragma once

#include <locale>
#include <sstream>
#include <stdexcept>

namespace pomona {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <typename... Parts>
std::string message(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());  // An app's own may group the digits of a number.
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(message(parts...));
}

}  // namespace pomona
