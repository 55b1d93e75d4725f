// Keeps the ranks of a tensor-parallel model on one text. Their clocks, their seeds and their chips' rounding differ.
#pragma once

#include "generation/decoding/device.h"

namespace pomona::generation {

// Every rank makes the same calls. For a model that runs alone they cost nothing.
class Ranks {
 public:
  explicit Ranks(const Model& model) : count_(model.session().place ? model.session().place->size : 1) {}

  bool is_alone() const { return count_ == 1; }

  // The values of rank 0. Each rank gives as many.
  std::vector<int64_t> agree_on(std::vector<int64_t> values) const {
    if (is_alone() || values.empty()) return values;
    std::vector<int64_t> all = device->gather(values);
    all.resize(values.size());
    return all;
  }

  void require_same(const std::string& request) const {
    if (is_alone()) return;
    auto all = device->gather({crc32({reinterpret_cast<const uint8_t*>(request.data()), request.size()})});
    if (std::ranges::count(all, all[0]) != count_) {
      fail("The ranks were given different prompts or options. Make the same call on each.");
    }
  }

 private:
  int count_;
};

}  // namespace pomona::generation
