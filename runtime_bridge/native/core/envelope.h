// The frame around every payload. compile_specs/envelope.py writes it.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace pomona {

using Bytes = std::span<const uint8_t>;

// zlib's CRC-32. `before` is that of the bytes that precede these.
uint32_t crc32(Bytes data, uint32_t before = 0);

// Checks the kind, version, length and checksum, and returns the body.
Bytes open_envelope(Bytes data, std::string_view name, std::string_view magic, uint32_t newest_version);

}  // namespace pomona
