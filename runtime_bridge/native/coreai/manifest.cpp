#include "coreai/manifest.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "coreai/sha256.h"

namespace pomona::coreai {
namespace {

constexpr uint32_t kNewestVersion = 4;
constexpr int64_t kMostElements = int64_t{1} << 40;
constexpr std::string_view kDigits = "0123456789abcdef";

bool is_among(std::string_view text, std::initializer_list<std::string_view> choices) {
  return std::ranges::count(choices, text);
}

bool is_float(std::string_view dtype) { return is_among(dtype, {"float16", "bfloat16", "float32"}); }

void check_dtype(std::string_view dtype) {
  if (!is_float(dtype) && !is_among(dtype, {"bool", "uint8", "int8", "int16", "int32", "int64"})) {
    fail("it names an unknown dtype");
  }
}

Blob read_blob(const Node& node) {
  Blob blob{node["size"].index(SIZE_MAX / 2), node["sha256"].text()};
  if (blob.sha256.size() != 64 || blob.sha256.find_first_not_of(kDigits) != kDigits.npos)
    fail("a checksum is malformed");
  return blob;
}

bool stays_inside(const std::string& path) {
  std::string parts = "/" + path + "/";
  auto has = [&](std::string_view text) { return parts.find(text) != parts.npos; };
  return !has("//") && !has("/./") && !has("/../") && !has({"\0", 1});
}

// Equal names mean equal content.
std::string content_name(const Asset& asset) {
  auto entry = [](const auto& file) {
    return message("(", written(file.first), ", ", file.second.size, ", ", written(file.second.sha256), ")");
  };
  std::string digest = short_digest(message("[", joined(asset.files, ", ", entry), "]"));
  return digest + (asset.is_bundle() ? "." + asset.architecture + ".aimodelc" : ".aimodel");
}

Asset read_asset(const Node& node) {
  Asset asset{node["name"].text(),
              {},
              node["architecture"].text_or_empty(),
              node["platform"].text_or_empty(),
              node["in_sidecar"].flag()};
  if (!stays_inside(asset.name) || asset.name.find('/') != asset.name.npos) {
    fail("the asset name ", written(asset.name), " is not the name of one folder, and may leave its own");
  }
  for (const auto& [path, blob] : node["files"].entries()) {
    if (!stays_inside(path)) fail("the file name ", written(path), " leaves the folder of ", asset.name);
    asset.files[path] = read_blob(blob);
  }
  if (asset.name != content_name(asset)) fail("the asset name ", written(asset.name), " does not come from its files");
  return asset;
}

int64_t element_count(const Shape& shape) {
  int64_t count = 1;
  for (int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(count, size, &count) || count > kMostElements) fail("a size is malformed");
  }
  return count;
}

State read_state(const Node& node) {
  State state{node["name"].text(), node["argument"].text(), node["dtype"].text(), node["shape"].each(&Node::integer),
              std::nullopt,        node["written"].flag()};
  check_dtype(state.dtype);
  uint64_t nbytes = element_count(state.shape) * dtype_called(held_as(state.dtype)).size;
  if (node["initial"].is_null()) return state;
  state.initial = read_blob(node["initial"]);
  if (state.initial->size != nbytes || !nbytes) fail("the first value of ", written(state.name), " has the wrong size");
  return state;
}

// Reads variants, whose parts refer to the inputs and the state of `manifest`.
struct VariantReader {
  const Manifest& manifest;
  uint32_t version;
  const std::vector<Slot>& inputs = manifest.signature.inputs;

  // With its dtype, which is empty if there is no such tensor.
  std::pair<Source, std::string> source(const Node& node) const {
    if (!node.is_text()) {
      size_t index = node.integer();
      return {{false, index}, index < inputs.size() ? inputs[index].dtype : ""};
    }
    auto found = std::ranges::find(manifest.state, node.text(), &State::argument);
    return {{true, size_t(found - manifest.state.begin())}, found != manifest.state.end() ? found->dtype : ""};
  }

  FixedSize fixed_size(const Node& node) const {
    std::vector<Node> parts = node.items(3);
    size_t input = parts[0].index(inputs.size());
    if (inputs[input].dtype.empty()) fail("a variant names a dimension that no input has");
    return {input, parts[1].index(inputs[input].shape.size()), parts[2].integer()};
  }

  std::vector<RangeCheck> ranges(const Node& list) const {
    std::vector<RangeCheck> checks;
    for (const Node& node : list.items()) {
      auto [place, dtype] = source(node["source"]);
      if (dtype.empty()) fail("a check names an input that does not exist");
      if (is_float(dtype)) continue;
      checks.push_back({place, Expression(node["start"]), Expression(node["stop"]), node["purpose"].text() == "index"});
    }
    std::ranges::stable_sort(checks, {}, [](const RangeCheck& each) {
      return std::tuple(each.source.is_state, each.source.index, !each.is_index);
    });
    return checks;
  }

  Extent extent(const Node& node) const {
    auto [place, dtype] = source(node["source"]);
    int64_t most = node["most"].integer();
    auto is_as_long = [&](const State& each) { return element_count(each.shape) >= most; };
    if (held_as(dtype) != "int32" || most < 1 || std::ranges::none_of(manifest.state, is_as_long)) {
      fail("an extent names no integer input, or is longer than any state");
    }
    return {place, Expression(node["offset"]), most};
  }

  Source run(const Node& node) const {
    auto [place, dtype] = source(node);
    if (held_as(dtype) != "int32") fail("a run of positions is no integer input");
    return place;
  }

  HostValue host_value(const Node& node) const {
    constexpr std::string_view kKinds[] = {"first", "last", "is_consecutive"};  // In the order of the enum.
    auto [place, dtype] = source(node["source"]);
    auto kind = std::ranges::find(kKinds, node["kind"].text());
    if (held_as(dtype) != "int32" || kind == std::end(kKinds)) fail("a precondition reads no integer input or state");
    return {node["symbol"].text(), place, HostValue::Kind(kind - kKinds)};
  }

  Variant operator()(const Node& node) const {
    auto read_extent = [&](const Node& each) { return extent(each); };
    Variant variant;
    variant.function = node["function"].text_or_empty();
    variant.dims = node["dims"].each([&](const Node& each) { return fixed_size(each); });
    variant.ranges = ranges(node["ranges"]);
    variant.sizes = node["sizes"].each(Condition::read);
    variant.failures = node["failures"].each(&Node::text);
    for (const auto& [name, shape] : node["empty_outputs"].entries()) variant.empty_outputs[name] = read_shape(shape);
    if (version >= 2) variant.extents = node["extents"].each(read_extent);
    if (version >= 3) {
      variant.limits = node["limits"].each(read_extent);
      variant.runs = node["runs"].each([&](const Node& each) { return run(each); });
    }
    if (version >= 4) {
      variant.host_values = node["host_values"].each([&](const Node& each) { return host_value(each); });
      variant.preconditions = node["preconditions"].each(Condition::read);
    }
    return variant;
  }
};

std::string read_compute(const Node& body, uint32_t version) {
  if (version < 3) {
    auto preferred = body["assets"].each([](const Node& asset) { return asset["preferred_compute"].text_or_empty(); });
    return std::ranges::count(preferred, std::string("neural-engine")) ? "neural-engine" : "gpu";
  }
  std::string compute = body["compute"].text();
  if (!is_among(compute, {"gpu", "neural-engine", "cpu"})) fail("it names an unknown compute unit");
  return compute;
}

}  // namespace

uint64_t Asset::size() const {
  uint64_t total = 0;
  for (const auto& [path, blob] : files) total += blob.size;
  return total;
}

Manifest Manifest::from_bytes(Bytes payload) {
  Manifest manifest;
  read_document(payload, "Core AI payload", "PCAI", kNewestVersion, [&](const Node& body, uint32_t version) {
    manifest.signature = Signature::read(body["signature"], version >= 3);
    for (const Slot& slot : manifest.signature.inputs) {
      if (!slot.dtype.empty()) check_dtype(slot.dtype);
    }
    for (const Slot& slot : manifest.signature.outputs) check_dtype(slot.dtype);
    manifest.state = body["state"].each(read_state);
    manifest.assets = body["assets"].each(read_asset);
    manifest.variants = body["variants"].each(VariantReader{manifest, version});
    manifest.compute = read_compute(body, version);
    if (manifest.variants.empty()) fail("it has no function");
  });
  return manifest;
}

std::map<std::string, Shape> Manifest::listed_sizes() const {
  std::map<std::string, Shape> listed;
  for (const Symbol& symbol : signature.symbols) {
    std::set<int64_t> sizes;
    auto is_its = [&](const FixedSize& each) { return each.input == symbol.input && each.axis == symbol.axis; };
    auto fixes_it = [&](const Variant& variant) {
      auto found = std::ranges::find_if(variant.dims, is_its);
      auto size = found == variant.dims.end() ? std::nullopt : symbol.solve(found->size);
      if (size) sizes.insert(*size);
      return size.has_value();
    };
    if (std::ranges::all_of(variants, fixes_it)) listed[symbol.name].assign(sizes.begin(), sizes.end());
  }
  return listed;
}

bool Manifest::is_dynamic() const {
  auto has_extent = [](const Variant& each) { return !each.extents.empty(); };
  return listed_sizes().size() < signature.symbols.size() || std::ranges::any_of(variants, has_extent);
}

}  // namespace pomona::coreai
