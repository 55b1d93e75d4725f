#include "core/envelope.h"

#include <bit>
#include <cstring>

#include "core/error.h"

// From zlib. Every system has the library, but not every one its header.
extern "C" unsigned long crc32_z(unsigned long crc, const unsigned char* data, size_t size);

namespace pomona {
namespace {

static_assert(std::endian::native == std::endian::little);

struct Header {
  char magic[4];
  uint32_t version, length, checksum;
};

}  // namespace

uint32_t crc32(Bytes data, uint32_t before) {
  if (data.empty()) return before;  // For a null pointer, zlib would start again.
  return uint32_t(crc32_z(before, data.data(), data.size()));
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
