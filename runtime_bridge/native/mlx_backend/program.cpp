#include "mlx_backend/program.h"

#include <algorithm>

#include "core/document.h"
#include "mlx_backend/decoder.h"

namespace pomona::mlx {
namespace {

constexpr uint32_t kNewestVersion = 3;
constexpr size_t kHighestRank = 32;

Input decode_input(Decoder& decoder, const Json& data) {
  auto name = data.at("name").get<std::string>();
  if (data.contains("symbol")) return {name, decoder.symbol(data["symbol"]), std::nullopt, 0};
  return {name, decoder.array(data.at("register")), dtype_named(data.at("dtype")), data.at("rank").get<size_t>()};
}

Weight decode_weight(Decoder& decoder, const Json& data) {
  mx::Dtype dtype = dtype_named(data.at("dtype"));
  Weight weight{decoder.array(data.at("register")),
                dtype,
                {},
                dtype.size(),
                {},
                data.value("key", ""),
                data.value("checksum", 0u),
                data.value("state", "")};
  for (const auto& size : list(data.at("shape"))) {
    weight.shape.push_back(extent(size.get<int64_t>()));
    if (weight.shape.back() < 0 || weight.shape.size() > kHighestRank ||
        __builtin_mul_overflow(weight.nbytes, weight.shape.back(), &weight.nbytes)) {
      fail("a weight has an impossible shape");
    }
  }
  if (weight.key.empty()) {
    weight.data = data.at("data").get_binary();
    if (weight.data.size() != weight.nbytes && weight.data.size() != dtype.size()) fail("a weight has the wrong size");
  }
  return weight;
}

group::Requirements decode_requirements(const Json& data, bool has_state) {
  const Json& rank = data.at("rank");
  // pomona 0.3 did not write "same_inputs". Its shards are the programs for one rank that have state.
  return {data.at("size").get<int>(), rank.is_null() ? std::nullopt : std::optional(rank.get<int>()),
          data.at("fingerprint").get<uint32_t>(), data.value("same_inputs", has_state && !rank.is_null())};
}

Program decode_body(Bytes body) {
  Json data = unpack(body);
  Program program;
  program.arrays = data.at("registers").get<size_t>();
  if (program.arrays > body.size()) fail("it has more registers than bytes");
  program.sidecar = data.value("sidecar", "");
  if (program.sidecar.find_first_of(std::string("/\\\0", 3)) != std::string::npos || program.sidecar.starts_with('.')) {
    fail("the name of its sidecar leaves the folder");
  }
  if (data.contains("group")) program.requirements = decode_requirements(data["group"], !data.at("updates").empty());
  Decoder decoder(program.arrays);
  for (const auto& input : list(data.at("inputs"))) program.inputs.push_back(decode_input(decoder, input));
  for (const auto& weight : list(data.at("weights"))) program.weights.push_back(decode_weight(decoder, weight));
  program.block = decoder.block(data.at("steps"));
  program.outputs = decoder.arrays(data.at("outputs"));
  for (const auto& update : list(data.at("updates"))) {
    auto state = update.at(0).get<std::string>();
    if (state.empty() || std::ranges::count(program.weights, state, &Weight::state) == 0) fail("it updates no state");
    program.updates.push_back({state, decoder.array(update.at(1))});
  }
  program.symbols = decoder.symbol_count();
  return program;
}

}  // namespace

Program decode(Bytes payload) {
  Bytes body = open_envelope(payload, "MLX payload", "PMLX", kNewestVersion);
  try {
    return decode_body(body);
  } catch (const std::exception& error) {
    fail("The MLX payload is damaged: ", error.what(), ".");
  }
}

}  // namespace pomona::mlx
