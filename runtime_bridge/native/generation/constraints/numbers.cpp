#include "generation/constraints/numbers.h"

#include <charconv>
#include <cmath>
#include <utility>

#include "core/error.h"
#include "core/values.h"

namespace pomona::generation {
namespace {

using Fixed = __int128;  // A number times 10 to the power of its decimal places.

constexpr int kPlaces = 12, kMostPlaces = 18;
constexpr double kLargestBound = 2e19;
constexpr int64_t kMostMultiples = 1000;
constexpr std::string_view kAnyNumber = R"(-?(0|[1-9]\d{0,17})(\.\d{1,18})?([eE][+-]?\d{1,2})?)";

struct Range {
  Fixed least, most;
};

Fixed power_of_ten(int exponent) { return exponent ? 10 * power_of_ten(exponent - 1) : 1; }

std::string digits_of(Fixed value, size_t width = 1) {
  std::string digits;
  for (; value || digits.size() < width; value /= 10) digits.insert(digits.begin(), '0' + value % 10);
  return digits;
}

// The nearest number with so many places that is within the bound. `side` is 1 for a minimum, and -1 for a maximum.
Fixed inside(const Json& bound, int side, bool is_exclusive, int places) {
  std::string text = bound.dump();
  if (bound.is_number_float() || (is_exclusive && places)) {
    double value = std::clamp(bound.get<double>(), -kLargestBound, kLargestBound);
    // A reader rounds the answer to a double, which must still differ from the bound.
    if (std::exchange(is_exclusive, false)) value = std::nextafter(value, side * INFINITY);
    char buffer[400];
    text.assign(buffer, std::to_chars(buffer, std::end(buffer), value, std::chars_format::fixed).ptr);
  }
  const int sign = text.starts_with('-') ? -1 : 1;
  const size_t point = std::min(text.find('.'), text.size());
  text.resize(std::max(text.size(), point + 1 + places), '0');
  Fixed magnitude = 0;
  for (size_t at = sign < 0; at <= point + places; ++at) {
    if (at != point) magnitude = 10 * magnitude + (text[at] - '0');
  }
  const bool is_cut = text.find_first_not_of('0', point + 1 + places) != text.npos;
  return sign * magnitude + (is_exclusive || (is_cut && sign == side) ? side : 0);
}

Range range_of(const Json& schema, int places) {
  auto end = [&](const char* inclusive, const char* exclusive, int side) {
    std::optional<Fixed> found;
    for (const char* name : {inclusive, exclusive}) {
      if (!schema.contains(name)) continue;
      const Fixed value = inside(schema[name], side, name == exclusive, places);
      if (!found || side * value > side * *found) found = value;
    }
    return found;
  };
  const auto least = end("minimum", "exclusiveMinimum", 1), most = end("maximum", "exclusiveMaximum", -1);
  const Fixed largest = power_of_ten(18 + places) - 1;
  return {least.value_or(std::min(-largest, most.value_or(0))), most.value_or(std::max(largest, least.value_or(0)))};
}

// Any `count` last digits of a number, of which `places` are decimals.
std::string any_digits(int count, int places) {
  if (count < places) return count ? message("\\d{0,", count, "}") : "";
  return (count > places ? message("\\d{", count - places, "}") : "") +
         (places ? message("(\\.\\d{1,", places, "})?") : "");
}

// The last digits of a number, from `least` to `most`, which are equally long. Decimals that are zero may be left out.
std::string digits_between(const std::string& least, const std::string& most, int places) {
  const int count = least.size();
  const bool is_from_zero = least == std::string(count, '0');
  if (is_from_zero && most == std::string(count, '9')) return any_digits(count, places);
  std::string pattern;
  if (least[0] == most[0]) {
    pattern = least[0] + digits_between(least.substr(1), most.substr(1), places);
  } else {
    pattern = message("(", least[0], digits_between(least.substr(1), std::string(count - 1, '9'), places), "|");
    if (most[0] - least[0] > 1) {
      pattern += message("[", char(least[0] + 1), "-", char(most[0] - 1), "]", any_digits(count - 1, places), "|");
    }
    pattern += message(most[0], digits_between(std::string(count - 1, '0'), most.substr(1), places), ")");
  }
  if (count == places) pattern = "\\." + pattern;
  return count <= places && is_from_zero ? "(" + pattern + ")?" : pattern;
}

std::string magnitudes(Range range, int places) {
  const std::string least = digits_of(range.least, places + 1), most = digits_of(range.most, places + 1);
  if (least.size() == most.size()) return digits_between(least, most, places);
  std::string pattern = message("(", digits_between(least, std::string(least.size(), '9'), places), "|");
  if (most.size() > least.size() + 1) {
    pattern += message("[1-9]\\d{", least.size() - places, ",", most.size() - places - 2, "}",
                       any_digits(places, places), "|");
  }
  return pattern + digits_between(digits_of(power_of_ten(most.size() - 1)), most, places) + ")";
}

std::vector<std::string> multiples(Range range, const Json& step, const std::string& name) {
  const double size = step;
  if (size < 1 || size > kLargestBound || size != std::floor(size) ||
      (range.most - range.least) / size > kMostMultiples) {
    fail(name, " has a multipleOf that is not supported: it must be a whole number, with a minimum and a maximum that ",
         "leave at most ", kMostMultiples, " values.");
  }
  const Fixed whole = inside(step, 1, false, 0);
  std::vector<std::string> all;
  for (Fixed value = range.least / whole * whole; value <= range.most; value += whole) {
    if (value >= range.least) all.push_back(value < 0 ? message("-", digits_of(-value)) : digits_of(value));
  }
  return all;
}

}  // namespace

std::optional<std::string> number_pattern(const Json& schema, bool is_integer, const std::string& name) {
  bool has_bound = false;
  for (auto [keyword, side] :
       {std::pair{"minimum", 1}, {"exclusiveMinimum", 1}, {"maximum", -1}, {"exclusiveMaximum", -1}}) {
    has_bound |= schema.contains(keyword);
    if (side * schema.value(keyword, 0.0) > kLargestBound) {
      fail(name, " has a ", keyword, " beyond ", side * kLargestBound, ", which is not supported.");
    }
  }
  const bool has_step = schema.contains("multipleOf");
  int places = is_integer || has_step ? 0 : kPlaces;
  if (places && !has_bound) return std::string(kAnyNumber);
  Range range = range_of(schema, places);
  if (places && range.most - range.least < power_of_ten(kMostPlaces - kPlaces))
    range = range_of(schema, places = kMostPlaces);
  if (range.least > range.most) return std::nullopt;
  std::vector<std::string> alternatives;
  if (has_step) {
    alternatives = multiples(range, schema["multipleOf"], name);
  } else {
    if (range.most >= 0) alternatives.push_back(magnitudes({std::max<Fixed>(range.least, 0), range.most}, places));
    if (range.least < 0)
      alternatives.push_back(message("-", magnitudes({std::max<Fixed>(-range.most, 1), -range.least}, places)));
  }
  return alternatives.empty() ? std::nullopt : std::optional(joined(alternatives, "|", std::identity()));
}

}  // namespace pomona::generation
