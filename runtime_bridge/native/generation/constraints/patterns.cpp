#include "generation/constraints/patterns.h"

#include <algorithm>
#include <cctype>
#include <map>

#include "core/error.h"

namespace pomona::generation {
namespace {

constexpr size_t kLongestPattern = 10'000, kDeepestGroup = 100;
constexpr std::string_view kKnownEscapes = "dDwWsSfnrtvxu0";
constexpr std::string_view kEscapedInJson[] = {"\"", "\\\"", "\\\\", "\n", "\\n", "\t", "\\t", "\r", "\\r"};

std::map<std::string, std::string> format_patterns() {
  const std::string day = R"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)";
  const std::string leap_year = R"([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)";
  const std::string date = R"(([1-9]\d{3}-()" + day + ")|(" + leap_year + ")-02-29)";
  const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = minute + R"(:[0-5]\d(\.\d{1,6})?(Z|[+-])" + minute + ")";
  const std::string clock = R"(T(\d{1,4}H(\d{1,4}M(\d{1,4}S)?)?|\d{1,4}M(\d{1,4}S)?|\d{1,6}S))";
  const std::string host = R"(([a-z0-9]+(-[a-z0-9]+)*\.)+[a-z]{2,12})";
  const std::string byte = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string path = R"(([\w.~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*)";
  return {{"date", date},
          {"time", time},
          {"date-time", date + "T" + time},
          {"duration", R"(P(\d{1,4}W|\d{1,4}D()" + clock + ")?|" + clock + ")"},
          {"email", R"([\w+-]+(\.[\w+-]+)*@)" + host},
          {"hostname", host},
          {"ipv4", "(" + byte + R"(\.){3})" + byte},
          {"ipv6", "([0-9a-f]{1,4}:){7}[0-9a-f]{1,4}"},
          {"uri", "[a-z]+://" + host + R"((:[1-9]\d{0,3})?(/)" + path + ")?(#" + path + ")?"},
          {"uuid", "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"}};
}

// The length of the escape, the class of characters or the single byte with which a pattern starts.
size_t item_length(std::string_view pattern) {
  size_t length = pattern[0] == '\\' ? 2 : 1;
  if (pattern[0] == '[') {
    while (length < pattern.size() && pattern[length] != ']') length += pattern[length] == '\\' ? 2 : 1;
    ++length;
  }
  return std::min(length, pattern.size());
}

// xgrammar 0.2.9 builds wrong automata for (X)? and (X){n,}: it matches 05 to 0(\.\d+)?. Equal forms come out right.
std::string with_safe_repetitions(std::string_view pattern) {
  std::string safe;
  std::vector<size_t> open_groups;
  for (size_t length; !pattern.empty(); pattern.remove_prefix(length)) {
    const std::string_view item = pattern.substr(0, length = item_length(pattern)), rest = pattern.substr(length);
    if (item == "(") open_groups.push_back(safe.size());
    safe += item;
    if (item != ")" || open_groups.empty()) continue;
    const size_t comma = std::min(rest.find_first_not_of("0123456789", 1), rest.size());
    if (rest.starts_with('?')) {
      safe += "{0,1}", ++length;
    } else if (rest.starts_with('{') && comma > 1 && rest.substr(comma).starts_with(",}")) {
      const bool may_be_absent = rest.find_first_not_of('0', 1) == comma;
      safe += may_be_absent ? "*" : message("+)", rest.substr(0, comma), "}");
      if (!may_be_absent) safe.insert(open_groups.back(), 1, '(');
      length += comma + 2;
    }
    open_groups.pop_back();
  }
  return safe;
}

}  // namespace

// With any flag, `.` matches no line end, as in other libraries.
Expression regex(std::string_view pattern, bool is_in_json_string) {
  const std::string quoted = literal(with_safe_repetitions(pattern)).ebnf;
  return {message("Regex(", quoted, R"(, flags="u", json_string=)", std::boolalpha, is_in_json_string, ")")};
}

std::string checked_pattern(std::string_view pattern, const std::string& name, bool is_in_json_string) {
  if (pattern.size() > kLongestPattern) fail(name, " is too long: it has more than ", kLongestPattern, " bytes.");
  auto refuse = [&](const auto&... what) { fail(name, " has ", what..., ", which is not supported."); };
  for (size_t at = 0; (at = pattern.find('\\', at)) < pattern.size() - 1; at += 2) {
    const char letter = pattern[at + 1];
    if (std::isalnum(uint8_t(letter)) && kKnownEscapes.find(letter) == pattern.npos) refuse("the escape \\", letter);
  }
  std::string kept;
  size_t depth = 0;
  bool is_at_start = true;
  for (size_t length; !pattern.empty(); pattern.remove_prefix(length)) {
    const std::string_view item = pattern.substr(0, length = item_length(pattern));
    if (item == "^" || item == "$") {
      const bool is_at_end = pattern.size() == 1 || pattern[1] == '|';
      if (depth || !(item == "^" ? is_at_start : is_at_end)) refuse("the anchor ", item, " inside it");
      continue;
    }
    if (is_in_json_string && std::ranges::count(kEscapedInJson, item)) refuse("the character ", item);
    for (std::string_view opening : {"(?=", "(?!", "(?<=", "(?<!"}) {
      if (pattern.starts_with(opening)) refuse("the lookaround ", opening);
    }
    depth += (item == "(") - (item == ")" && depth);
    if (depth > kDeepestGroup) fail(name, " nests more than ", kDeepestGroup, " groups deep.");
    kept += item;
    is_at_start = item == "|" || kept == "(?i)";
  }
  return kept;
}

std::optional<std::string> pattern_of_format(const std::string& format) {
  static const auto patterns = format_patterns();
  const auto found = patterns.find(format);
  return found == patterns.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace pomona::generation
