// What the host settles before Core AI runs: the variant for a call, the ranges of its integers, and its extents.
#pragma once

#include "coreai/manifest.h"

namespace pomona::coreai {

class Call {
 public:
  // Gives the elements of a state as dense int64.
  using StateReader = std::function<Array(size_t state)>;

  // Checks the inputs against the signature, chooses a variant, and checks its ranges and preconditions.
  Call(const Manifest& manifest, std::span<const Value> inputs, StateReader read_state);

  const Variant& variant() const { return *variant_; }
  const Sizes& sizes() const { return sizes_; }

  // A power of 2, or the whole cache: Core AI specializes a function for each new shape, which can take seconds.
  int64_t length(const Extent& extent);

 private:
  const std::vector<FixedSize>& matching_dims() const;
  bool takes_positions();
  void choose();
  void check(const RangeCheck& range);
  void check_preconditions();
  std::span<const int64_t> integers(Source source);
  std::optional<int64_t> needed(const Extent& extent);

  const Manifest& manifest_;
  std::span<const Value> inputs_;
  StateReader read_state_;
  Sizes sizes_;
  const Variant* variant_ = nullptr;
  std::map<std::pair<bool, size_t>, Array> integers_;
};

}  // namespace pomona::coreai
