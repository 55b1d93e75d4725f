#include "mlx_backend/ops/immediate.h"

#include <mlx/primitives.h>

#include <algorithm>
#include <numeric>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

namespace pomona::mlx {
namespace {

using Integers = std::vector<int64_t>;
using Operator = int64_t (*)(int64_t, int64_t);

constexpr size_t kMostIntegers = 1024;
constexpr int kNodesInAStep = 3;  // From one step, MLX may make a cast, a broadcast and the operation.

// Only a reshape may have to copy.
const std::unordered_set<std::string_view> kViews = {"Broadcast", "ExpandDims", "Slice", "Squeeze", "Transpose"};
const std::unordered_set<std::string_view> kReshapes = {"Flatten", "Reshape", "Unflatten"};

#define OPERATOR(name, result) {name, [](int64_t a, int64_t b) -> int64_t { return result; }}
// clang-format off
const std::unordered_map<std::string_view, Operator> kElementwise = {
    OPERATOR("AsType", a), OPERATOR("Contiguous", a), OPERATOR("Reshape", a), OPERATOR("LogicalNot", !a),
    OPERATOR("Add", uint64_t(a) + b), OPERATOR("Subtract", uint64_t(a) - b), OPERATOR("Multiply", uint64_t(a) * b),
    OPERATOR("Maximum", std::max(a, b)), OPERATOR("Minimum", std::min(a, b)),
    OPERATOR("Equal", a == b), OPERATOR("NotEqual", a != b), OPERATOR("Less", a < b), OPERATOR("LessEqual", a <= b),
    OPERATOR("Greater", a > b), OPERATOR("GreaterEqual", a >= b),
    OPERATOR("LogicalAnd", a && b), OPERATOR("LogicalOr", a || b),
    OPERATOR("BitwiseAnd", a & b), OPERATOR("BitwiseOr", a | b),
};
// clang-format on
#undef OPERATOR
const std::unordered_map<std::string_view, std::string_view> kReductions = {
    {"And", "LogicalAnd"}, {"Or", "LogicalOr"}, {"Max", "Maximum"}, {"Min", "Minimum"}};

// Calls `use` with a null pointer to the type of the elements. It is false for a dtype that positions never have.
bool with_type(mx::Dtype dtype, auto use) {
  if (dtype == mx::bool_) return use(static_cast<bool*>(nullptr)), true;
  if (dtype == mx::int32) return use(static_cast<int32_t*>(nullptr)), true;
  if (dtype == mx::uint32) return use(static_cast<uint32_t*>(nullptr)), true;
  if (dtype == mx::int64) return use(static_cast<int64_t*>(nullptr)), true;
  return false;
}

bool is_a_few_integers(const mx::array& x) {
  return x.size() && x.size() <= kMostIntegers && with_type(x.dtype(), [](auto*) {});
}

Integers elements_of(const mx::array& x) {
  Integers elements = {0};  // Their places, at first.
  for (size_t axis = 0; axis < x.ndim(); ++axis) {
    Integers places;
    for (int64_t start : elements) {
      for (int i = 0; i < x.shape()[axis]; ++i) places.push_back(start + i * x.strides()[axis]);
    }
    elements = std::move(places);
  }
  with_type(x.dtype(), [&]<typename T>(T*) {
    for (int64_t& element : elements) element = x.data<T>()[element];
  });
  return elements;
}

// MLX has already broadcast the operands, and given them one dtype.
std::optional<Integers> computed(const mx::array& x, std::string_view name) {
  const Arrays& inputs = x.inputs();
  if (!is_a_few_integers(x) || !std::ranges::all_of(inputs, is_a_few_integers)) return std::nullopt;
  if (name == "Arange") {
    auto [start, stop, step] = static_cast<const mx::Arange&>(x.primitive()).state();
    Integers result(x.size());
    for (size_t i = 0; i < result.size(); ++i) result[i] = int64_t(start) + int64_t(i) * int64_t(step);
    return result;
  }
  if (name == "Select") {
    Integers test = elements_of(inputs[0]), result = elements_of(inputs[1]), other = elements_of(inputs[2]);
    for (size_t i = 0; i < result.size(); ++i) result[i] = test[i] ? result[i] : other[i];
    return result;
  }
  if (auto found = kElementwise.find(name); found != kElementwise.end()) {
    Integers result = elements_of(inputs.front());
    std::ranges::transform(result, elements_of(inputs.back()), result.begin(), found->second);
    return result;
  }
  if (auto found = kReductions.find(name); found != kReductions.end() && x.size() == 1) {
    Integers terms = elements_of(inputs[0]);
    return Integers{std::accumulate(terms.begin(), terms.end(), terms[0], kElementwise.at(found->second))};
  }
  return std::nullopt;
}

// Gives `x` its data, if that is trivial. All of its inputs are complete.
bool fill(mx::array& x) {
  std::string_view name = x.primitive().name();
  if (kViews.contains(name) || (kReshapes.contains(name) && x.inputs()[0].flags().row_contiguous)) {
    Arrays results = {x};
    x.primitive().eval_cpu(x.inputs(), results);  // For a view, this only sets strides, and uses no stream.
    return true;
  }
  auto integers = x.primitive().stream() == host_stream() ? computed(x, name) : std::nullopt;
  if (!integers) return false;
  x.set_data(mx::allocator::malloc(x.nbytes()));
  return with_type(x.dtype(), [&]<typename T>(T*) { std::ranges::copy(*integers, x.data<T>()); });
}

bool complete(mx::array& x, int depth) {
  if (x.status() != mx::array::Status::unscheduled) return x.is_available();
  if (!depth || !x.has_primitive()) return false;
  bool is_ready = true;
  for (mx::array& input : x.inputs()) is_ready &= complete(input, depth - 1);
  if (!is_ready || !fill(x)) return false;
  x.set_status(mx::array::Status::available);
  x.detach();
  return true;
}

}  // namespace

void complete_if_trivial(mx::array& x) { complete(x, kNodesInAStep); }

}  // namespace pomona::mlx
