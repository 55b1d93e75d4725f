// SHA-256, in hexadecimal.
#pragma once

#include <string>

#include "core/envelope.h"

namespace pomona::coreai {

std::string sha256(Bytes data);

// Enough of the digest to name a folder by.
inline std::string short_digest(std::string_view text) {
  return sha256({reinterpret_cast<const uint8_t*>(text.data()), text.size()}).substr(0, 24);
}

}  // namespace pomona::coreai
