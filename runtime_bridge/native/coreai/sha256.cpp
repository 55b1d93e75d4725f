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

#ifdef __APPLE__

Digest digest(Bytes data) {
  constexpr size_t kPiece = 1 << 30;  // A length has 32 bits.
  CC_SHA256_CTX context;
  CC_SHA256_Init(&context);
  for (size_t at = 0; at < data.size(); at += kPiece) {
    CC_SHA256_Update(&context, &data[at], CC_LONG(std::min(kPiece, data.size() - at)));
  }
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

Digest digest(Bytes data) {
  static const auto start = root_fractions<8>(sqrtl);
  auto state = start;
  const uint64_t bits = data.size() * 8;
  for (; data.size() >= kBlock; data = data.subspan(kBlock)) compress(state, data.data());
  uint8_t tail[2 * kBlock] = {};
  *std::ranges::copy(data, tail).out = 0x80;
  const size_t length = data.size() + 1 + sizeof bits > kBlock ? 2 * kBlock : kBlock;
  for (size_t i = 0; i < sizeof bits; ++i) tail[length - 1 - i] = uint8_t(bits >> 8 * i);
  for (size_t at = 0; at < length; at += kBlock) compress(state, tail + at);
  Digest result;
  for (size_t i = 0; i < result.size(); ++i) result[i] = uint8_t(state[i / 4] >> (24 - 8 * (i % 4)));
  return result;
}

#endif

}  // namespace

std::string sha256(Bytes data) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (uint8_t byte : digest(data)) text += {kDigits[byte / 16], kDigits[byte % 16]};
  return text;
}

}  // namespace pomona::coreai
