// SHA-256, in hexadecimal.
#pragma once

#include <functional>
#include <string>

#include "core/envelope.h"

namespace pomona::coreai {

using Take = std::function<void(Bytes)>;

// Of all that `read` passes on, piece by piece.
std::string sha256(const std::function<void(const Take&)>& read);

inline std::string sha256(Bytes data) {
  return sha256([&](const Take& take) { take(data); });
}

// Enough of the digest to name a folder by.
inline std::string short_digest(std::string_view text) {
  return sha256(Bytes{reinterpret_cast<const uint8_t*>(text.data()), text.size()}).substr(0, 24);
}

}  // namespace pomona::coreai
