// Decodes each Core AI payload on standard input, and plans a call of the least sizes that it allows.

#include "coreai/manifest.h"

#include <algorithm>

#include "coreai/calls.h"
#include "payloads.h"

using namespace pomona;

// Zeros. A size that a mutation has made huge is cut down, and so refused.
Array made_up(const std::string& dtype, Shape shape) {
  for (int64_t& size : shape) size = std::clamp<int64_t>(size, 0, 8);
  if (shape.size() > 5) shape.resize(5);
  return converted({dtype, shape, {}}, dtype);
}

void plan(const coreai::Manifest& manifest) {
  Sizes least;
  for (const Symbol& each : manifest.signature.symbols) least[each.name] = std::max<int64_t>(each.min, 2);
  std::vector<Value> inputs;
  for (const Slot& slot : manifest.signature.inputs) {
    inputs.push_back(slot.dtype.empty() ? slot.constant : made_up(slot.dtype, evaluate(slot.shape, least)));
  }
  manifest.is_dynamic();
  manifest.signature.admit(inputs);
  coreai::Call call(manifest, inputs, [&](size_t state) { return made_up("int64", manifest.state.at(state).shape); });
  for (const coreai::Extent& each : call.variant().extents) call.length(each);
}

int main() {
  try_each_payload([](Bytes payload) { plan(coreai::Manifest::from_bytes(payload)); });
}
