#include "coreai/calls.h"

#include <algorithm>
#include <bit>
#include <set>

#include "core/error.h"

namespace pomona::coreai {
namespace {

constexpr int64_t kShortestExtent = 256;

bool is_consecutive(std::span<const int64_t> values) {
  auto breaks = [](int64_t a, int64_t b) { return a == INT64_MAX || b != a + 1; };
  return std::ranges::adjacent_find(values, breaks) == values.end();
}

bool counts_up(std::span<const int64_t> positions) {
  return positions.empty() || (positions[0] >= 0 && is_consecutive(positions));
}

}  // namespace

Call::Call(const Manifest& manifest, std::span<const Value> inputs, StateReader read_state)
    : manifest_(manifest),
      inputs_(inputs),
      read_state_(std::move(read_state)),
      sizes_(manifest.signature.bind(inputs)) {
  choose();
  if (variant_->function.empty()) return;
  for (const RangeCheck& range : variant_->ranges) check(range);
  check_preconditions();
}

const std::vector<FixedSize>& Call::matching_dims() const {
  auto given = [&](const FixedSize& dim) { return std::get<Array>(inputs_[dim.input]).shape[dim.axis]; };
  auto fits = [&](const FixedSize& dim) { return given(dim) == dim.size; };
  for (const Variant& each : manifest_.variants) {
    if (std::ranges::all_of(each.dims, fits)) return each.dims;
  }
  auto listed = [&](const FixedSize& dim) {
    std::set<int64_t> sizes;
    for (const Variant& variant : manifest_.variants) {
      for (const FixedSize& each : variant.dims) {
        if (each.input == dim.input && each.axis == dim.axis) sizes.insert(each.size);
      }
    }
    return sizes;
  };
  const auto& dims = manifest_.variants[0].dims;
  auto unlisted = std::ranges::find_if(dims, [&](const FixedSize& dim) { return !listed(dim).contains(given(dim)); });
  const FixedSize& culprit = unlisted == dims.end() ? dims[0] : *unlisted;
  fail("Dimension ", culprit.axis, " of input ", written(manifest_.signature.inputs[culprit.input].name), " is ",
       given(culprit), ", but the model was lowered for the sizes ",
       joined(listed(culprit), ", ", [](int64_t size) { return std::to_string(size); }),
       ". Pad the input to one of them, or add it to input_enumerations.");
}

bool Call::takes_positions() {
  auto fits = [&](const Extent& limit) { return needed(limit).value_or(INT64_MAX) <= limit.most; };
  return std::ranges::all_of(variant_->limits, fits) &&
         std::ranges::all_of(variant_->runs, [&](Source source) { return counts_up(integers(source)); });
}

void Call::choose() {
  const auto& dims = matching_dims();
  for (const Variant& each : manifest_.variants) {
    if (each.dims != dims) continue;
    for (const Condition& condition : each.sizes) {
      if (condition.holds(sizes_)) continue;
      std::vector<std::string> shapes;
      for (const Value& input : inputs_) {
        if (auto* array = std::get_if<Array>(&input)) shapes.push_back(written(array->shape));
      }
      fail(condition.message, " The inputs have the shapes ", joined(shapes, ", ", std::identity()), ".");
    }
    variant_ = &each;
    if (takes_positions()) return;
  }
  fail(
      "The model was lowered for the Neural Engine, where it writes its cache in one piece. "
      "So the positions of a call have to count up in ones, from 0 or more.");
}

void Call::check(const RangeCheck& range) {
  auto values = integers(range.source);
  if (values.empty()) return;
  const auto [low, high] = std::ranges::minmax(values);
  const int64_t start = range.start.size(sizes_), stop = range.stop.size(sizes_), culprit = low < start ? low : high;
  if (low >= start && high < stop) return;
  const size_t index = range.source.index;
  std::string what = range.source.is_state ? "The buffer " + written(manifest_.state[index].name)
                                           : "Input " + written(manifest_.signature.inputs[index].name);
  if (range.is_index) fail(what, " has the index ", culprit, ", out of range for a dimension of size ", stop, ".");
  fail(what, " has the value ", culprit, ". Core AI has no int64, and takes an index, a position or a mask from ",
       start, " to ", std::max(stop, INT64_MIN + 1) - 1, ".");
}

void Call::check_preconditions() {
  if (variant_->preconditions.empty()) return;
  Sizes known;
  for (const auto& [symbol, source, kind] : variant_->host_values) {
    auto values = integers(source);
    if (kind == HostValue::Kind::kIsConsecutive) {
      known[symbol] = is_consecutive(values);
    } else if (!values.empty()) {
      known[symbol] = kind == HostValue::Kind::kFirst ? values.front() : values.back();
    }
  }
  for (const Condition& each : variant_->preconditions) {
    if (!each.holds(known)) fail(each.message);
  }
}

std::span<const int64_t> Call::integers(Source source) {
  Array& values = integers_[{source.is_state, source.index}];
  if (values.dtype.empty() && source.is_state) {
    values = read_state_(source.index);
  } else if (values.dtype.empty()) {
    const Array& input = std::get<Array>(inputs_[source.index]);
    values = input.dtype == "int64" && input.is_dense() ? input : converted(input, "int64");
  }
  return {static_cast<const int64_t*>(values.data), values.count()};
}

// How much of the cache the positions reach. Nothing if they do not tell.
std::optional<int64_t> Call::needed(const Extent& extent) {
  auto positions = integers(extent.source);
  if (positions.empty()) return std::nullopt;
  const auto [low, high] = std::ranges::minmax(positions);
  int64_t end;
  if (low < 0 || __builtin_add_overflow(high, extent.offset.size(sizes_), &end)) return std::nullopt;
  return end;
}

int64_t Call::length(const Extent& extent) {
  int64_t least = std::max(std::min(needed(extent).value_or(extent.most), extent.most), kShortestExtent);
  return std::min<int64_t>(std::bit_ceil(uint64_t(least)), extent.most);
}

}  // namespace pomona::coreai
