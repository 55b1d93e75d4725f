#include "coreai/sha256.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#ifdef __APPLE__
#include <CommonCrypto/CommonDigest.h>
#endif

namespace pomona::coreai {
namespace {

using Digest = std::array<uint8_t, 32>;
using Reader = std::function<void(const Take&)>;

#ifdef __APPLE__

Digest digest(const Reader& read) {
  constexpr size_t kPiece = 1 << 30;  // A length has 32 bits.
  CC_SHA256_CTX context;
  CC_SHA256_Init(&context);
  read([&](Bytes data) {
    for (size_t at = 0; at < data.size(); at += kPiece) {
      CC_SHA256_Update(&context, &data[at], CC_LONG(std::min(size_t{kPiece}, data.size() - at)));
    }
  });
  Digest result;
  CC_SHA256_Final(result.data(), &context);
  return result;
}

#else  // Linux's C library has no hash.

constexpr size_t kBlock = 64;

// FIPS 180-4 takes its constants from the fractions of the roots of the first primes.
template <size_t Count>
std::array<uint32_t, Count> root_fractions(long double (*root)(long double)) {
  std::array<uint32_t, Count> fractions;
  for (size_t number = 2, found = 0; found < Count; ++number) {
    size_t factor = 2;
    while (number % factor) ++factor;
    if (factor == number) fractions[found++] = uint32_t(uint64_t(std::ldexp(root(number), 32)));
  }
  return fractions;
}

void compress(std::array<uint32_t, 8>& state, const uint8_t* block) {
  using std::rotr;
  static const auto constants = root_fractions<64>(cbrtl);
  uint32_t words[16];
  auto [a, b, c, d, e, f, g, h] = state;
#pragma GCC unroll 64
  for (size_t i = 0; i < 64; ++i) {
    uint32_t& word = words[i % 16];
    if (i < 16) {
      word = uint32_t(block[4 * i]) << 24 | block[4 * i + 1] << 16 | block[4 * i + 2] << 8 | block[4 * i + 3];
    } else {
      uint32_t x = words[(i + 1) % 16], y = words[(i + 14) % 16];
      word += (rotr(x, 7) ^ rotr(x, 18) ^ x >> 3) + words[(i + 9) % 16] + (rotr(y, 17) ^ rotr(y, 19) ^ y >> 10);
    }
    uint32_t first = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + (g ^ (e & (f ^ g))) + constants[i] + word;
    uint32_t second = (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) | (c & (a | b)));
    h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
  }
  const std::array changes{a, b, c, d, e, f, g, h};
  for (size_t i = 0; i < state.size(); ++i) state[i] += changes[i];
}

Digest digest(const Reader& read) {
  static const auto start = root_fractions<8>(sqrtl);
  auto state = start;
  uint64_t size = 0;
  uint8_t block[kBlock];
  auto take = [&](Bytes data) {
    while (!data.empty()) {
      const size_t count = std::min(data.size(), kBlock - size_t(size % kBlock));
      std::ranges::copy(data.first(count), block + size % kBlock);
      data = data.subspan(count);
      if ((size += count) % kBlock == 0) compress(state, block);
    }
  };
  read(take);
  const uint64_t bits = size * 8;
  uint8_t tail[2 * kBlock] = {0x80};
  const size_t length = kBlock - (size + sizeof bits) % kBlock + sizeof bits;
  for (size_t i = 0; i < sizeof bits; ++i) tail[length - 1 - i] = uint8_t(bits >> 8 * i);
  take({tail, length});
  Digest result;
  for (size_t i = 0; i < result.size(); ++i) result[i] = uint8_t(state[i / 4] >> (24 - 8 * (i % 4)));
  return result;
}

#endif

}  // namespace

std::string sha256(const Reader& read) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (uint8_t byte : digest(read)) text += {kDigits[byte / 16], kDigits[byte % 16]};
  return text;
}

}  // namespace pomona::coreai
