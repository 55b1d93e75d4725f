#include "core/envelope.h"

#include <array>
#include <bit>
#include <cstring>

#include "core/error.h"

namespace pomona {
namespace {

static_assert(std::endian::native == std::endian::little);

// Every weight is checked at load, so the checksum takes this many bytes a step.
constexpr size_t kStep = 16;

// Row n holds the remainder of each byte when n zero bytes follow it.
constexpr auto kRemainders = [] {
  std::array<std::array<uint32_t, 256>, kStep> rows{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t remainder = byte;
    for (auto& row : rows) {
      for (int bit = 0; bit < 8; ++bit) remainder = (remainder >> 1) ^ (remainder & 1 ? 0xEDB88320 : 0);
      row[byte] = remainder;
    }
  }
  return rows;
}();

struct Header {
  char magic[4];
  uint32_t version, length, checksum;
};

}  // namespace

uint32_t crc32(Bytes data, uint32_t before) {
  uint32_t crc = ~before;
  for (; data.size() >= kStep; data = data.subspan(kStep)) {
    uint32_t next = 0;
    for (size_t i = 4; i < kStep; ++i) next ^= kRemainders[kStep - 1 - i][data[i]];
    for (size_t i = 0; i < 4; ++i) next ^= kRemainders[kStep - 1 - i][data[i] ^ uint8_t(crc >> 8 * i)];
    crc = next;
  }
  for (uint8_t byte : data) crc = (crc >> 8) ^ kRemainders[0][byte ^ uint8_t(crc)];
  return ~crc;
}

Bytes open_envelope(Bytes data, std::string_view name, std::string_view magic, uint32_t newest_version) {
  Header header;
  if (data.size() < sizeof header) fail("The ", name, " is truncated: it has ", data.size(), " bytes.");
  std::memcpy(&header, data.data(), sizeof header);
  Bytes body = data.subspan(sizeof header);
  if (std::string_view(header.magic, 4) != magic)
    fail("The ", name, " is damaged: it does not start with ", magic, ".");
  if (header.version > newest_version) {
    fail("The ", name, " has format version ", header.version, ", newer than ", newest_version, ". Upgrade pomona.");
  }
  if (body.size() < header.length) {
    fail("The ", name, " is truncated: it has ", body.size(), " of ", header.length, " bytes.");
  }
  if (header.version == 0 || body.size() != header.length || crc32(body) != header.checksum) {
    fail("The ", name, " is damaged: its header or checksum does not match.");
  }
  return body;
}

}  // namespace pomona
