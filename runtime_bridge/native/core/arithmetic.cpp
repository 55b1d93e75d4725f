#include "core/arithmetic.h"

#include <cmath>
#include <map>

#include "core/error.h"

namespace pomona {
namespace {

bool whole(Number a, Number b) { return a.index() == 0 && b.index() == 0; }

bool less(Number a, Number b) { return whole(a, b) ? integer(a) < integer(b) : real(a) < real(b); }

[[noreturn]] void overflow() { fail("Arithmetic on sizes overflows 64 bits."); }

Number add(Number a, Number b) {
  if (!whole(a, b)) return real(a) + real(b);
  int64_t sum;
  if (__builtin_add_overflow(integer(a), integer(b), &sum)) overflow();
  return sum;
}

Number multiply(Number a, Number b) {
  if (!whole(a, b)) return real(a) * real(b);
  int64_t product;
  if (__builtin_mul_overflow(integer(a), integer(b), &product)) overflow();
  return product;
}

Number divide(Number a, Number b) {
  if (real(b) == 0) fail("Arithmetic on sizes divides by zero.");
  return real(a) / real(b);
}

Number floor_divide(Number a, Number b) {
  Number quotient = divide(a, b);
  if (!whole(a, b)) return std::floor(real(quotient));
  int64_t x = integer(a), y = integer(b);
  return y == -1 ? multiply(a, b) : x / y - (x % y != 0 && (x < 0) != (y < 0));
}

Number power(Number a, Number b) {
  if (!whole(a, b) || integer(b) < 0) return std::pow(real(a), real(b));
  Number result = int64_t{1};
  for (int64_t exponent = integer(b); exponent; exponent >>= 1) {
    if (exponent & 1) result = multiply(result, a);
    if (exponent > 1) a = multiply(a, a);
  }
  return result;
}

template <double (*Round)(double)>
Number rounded(Number a, Number) {
  return whole(a, a) ? a : integer(Round(real(a)));
}

}  // namespace

double real(Number number) {
  return std::visit([](auto value) { return double(value); }, number);
}

int64_t integer(Number number) {
  if (auto* exact = std::get_if<int64_t>(&number)) return *exact;
  if (!(std::abs(real(number)) < 0x1p63)) overflow();
  return int64_t(real(number));
}

const ScalarOperator& scalar_operator(const std::string& name) {
  using N = Number;
  static const std::map<std::string, ScalarOperator> operators = {
      {"add", {2, add}},
      {"mul", {2, multiply}},
      {"div", {2, divide}},
      {"floordiv", {2, floor_divide}},
      {"mod", {2, [](N a, N b) { return add(a, multiply(multiply(floor_divide(a, b), b), int64_t{-1})); }}},
      {"pow", {2, power}},
      {"min", {2, [](N a, N b) { return less(b, a) ? b : a; }}},
      {"max", {2, [](N a, N b) { return less(a, b) ? b : a; }}},
      {"eq", {2, [](N a, N b) -> N { return int64_t{whole(a, b) ? a == b : real(a) == real(b)}; }}},
      {"lt", {2, [](N a, N b) -> N { return int64_t{less(a, b)}; }}},
      {"not", {1, [](N a, N) -> N { return int64_t{real(a) == 0}; }}},
      {"floor", {1, rounded<std::floor>}},
      {"ceil", {1, rounded<std::ceil>}},
      {"trunc", {1, rounded<std::trunc>}},
      {"round", {1, rounded<std::nearbyint>}},
      {"float", {1, [](N a, N) -> N { return real(a); }}},
  };
  auto found = operators.find(name);
  if (found == operators.end()) fail("it has the unknown scalar operator ", name);
  return found->second;
}

}  // namespace pomona
