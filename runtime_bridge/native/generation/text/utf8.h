// The structure of UTF-8, for text that tokens may cut anywhere.
#pragma once

#include <algorithm>
#include <string_view>

namespace pomona::generation {

inline constexpr std::string_view kWhiteSpace = " \t\r\n";

inline bool is_continuation_byte(char byte) { return (byte & 0xC0) == 0x80; }

inline size_t count_characters(std::string_view text) {
  return text.size() - std::ranges::count_if(text, is_continuation_byte);
}

inline std::string_view first_character(std::string_view text) {
  size_t length = 1;
  while (length < text.size() && is_continuation_byte(text[length])) ++length;
  return text.substr(0, length);
}

inline std::string_view without_trailing_space(std::string_view text) {
  return text.substr(0, text.find_last_not_of(kWhiteSpace) + 1);
}

}  // namespace pomona::generation
