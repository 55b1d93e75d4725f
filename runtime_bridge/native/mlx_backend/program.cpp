#include "mlx_backend/program.h"

#include <algorithm>

#include "mlx_backend/decoder.h"

namespace pomona::mlx {
namespace {

constexpr uint32_t kNewestVersion = 2;
constexpr size_t kDeepestNesting = 200, kHighestRank = 32;

// The parser recurses, and reserves what a list claims to need, so both are bounded before it builds anything.
struct Limits : nlohmann::json_sax<Json> {
  size_t depth = 0, longest;
  explicit Limits(size_t bytes) : longest(bytes) {}

  bool enter(size_t length) {
    if (++depth > kDeepestNesting || length > longest)
      fail("it nests too deeply, or a list is longer than the payload");
    return true;
  }
  bool start_array(size_t length) override { return enter(length); }
  bool start_object(size_t length) override { return enter(length); }
  bool end_array() override { return depth--; }
  bool end_object() override { return depth--; }
  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(int64_t) override { return true; }
  bool number_unsigned(uint64_t) override { return true; }
  bool number_float(double, const std::string&) override { return true; }
  bool string(std::string&) override { return true; }
  bool binary(Json::binary_t&) override { return true; }
  bool key(std::string&) override { return true; }
  bool parse_error(size_t, const std::string&, const Json::exception& error) override { fail(error.what()); }
};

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

Program decode_body(Bytes body) {
  Limits limits(body.size());
  Json::sax_parse(body.begin(), body.end(), &limits, Json::input_format_t::msgpack);
  Json data = Json::from_msgpack(body.begin(), body.end());
  Program program;
  program.arrays = data.at("registers").get<size_t>();
  if (program.arrays > body.size()) fail("it has more registers than bytes");
  program.sidecar = data.value("sidecar", "");
  if (program.sidecar.find_first_of(std::string("/\\\0", 3)) != std::string::npos || program.sidecar.starts_with('.')) {
    fail("the name of its sidecar leaves the folder");
  }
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
