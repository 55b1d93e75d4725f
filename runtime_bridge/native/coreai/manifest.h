// The Core AI payload, in any of its versions. compile_specs/coreai_manifest.py writes it, and describes each part.
#pragma once

#include "core/signature.h"

namespace pomona::coreai {

struct Blob {
  uint64_t size;
  std::string sha256;
};

struct Asset {
  std::string name;
  std::map<std::string, Blob> files;
  std::string architecture, platform;  // Empty for the portable asset.
  bool in_sidecar;

  bool is_bundle() const { return !architecture.empty(); }
  std::string kind() const { return is_bundle() ? architecture : "portable"; }
  uint64_t size() const;
};

struct State {
  std::string name, argument, dtype;
  Shape shape;
  std::optional<Blob> initial;
  bool is_written;
};

// An input or a state, by its place.
struct Source {
  bool is_state;
  size_t index;
};

struct RangeCheck {
  Source source;
  Expression start, stop;
  bool is_index;
};

struct Extent {
  Source source;
  Expression offset;
  int64_t most;
};

// A number that the host reads from an integer input or state, for the variant's preconditions.
struct HostValue {
  enum class Kind { kFirst, kLast, kIsConsecutive };

  std::string symbol;
  Source source;
  Kind kind;
};

struct FixedSize {
  size_t input, axis;
  int64_t size;

  bool operator==(const FixedSize&) const = default;
};

struct Variant {
  std::string function;  // Empty if every output is.
  std::vector<FixedSize> dims;
  std::vector<RangeCheck> ranges;  // Of a source's checks, those of indices come first.
  std::vector<Condition> sizes;
  std::vector<std::string> failures;
  std::map<std::string, std::vector<Expression>> empty_outputs;
  std::vector<Extent> extents, limits;
  std::vector<Source> runs;
  std::vector<HostValue> host_values;
  std::vector<Condition> preconditions;
};

struct Manifest {
  Signature signature;
  std::vector<Variant> variants;
  std::vector<State> state;
  std::vector<Asset> assets;
  std::string compute;

  // Every place that it names exists, and no file name leaves its folder.
  static Manifest from_bytes(Bytes payload);

  // The values of each symbol that all variants fix, in rising order.
  std::map<std::string, Shape> listed_sizes() const;

  // Whether one function may be shown several shapes.
  bool is_dynamic() const;
};

// Core AI has no int64.
inline std::string held_as(const std::string& dtype) { return dtype == "int64" ? "int32" : dtype; }

}  // namespace pomona::coreai
