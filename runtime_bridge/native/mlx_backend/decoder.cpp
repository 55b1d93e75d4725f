#include "mlx_backend/decoder.h"

namespace pomona::mlx {

mx::Dtype dtype_named(const Json& name) {
  static const std::map<std::string, mx::Dtype> dtypes = {
      {"bool", mx::bool_},      {"uint8", mx::uint8},         {"uint16", mx::uint16},   {"uint32", mx::uint32},
      {"uint64", mx::uint64},   {"int8", mx::int8},           {"int16", mx::int16},     {"int32", mx::int32},
      {"int64", mx::int64},     {"bfloat16", mx::bfloat16},   {"float16", mx::float16}, {"float32", mx::float32},
      {"float64", mx::float64}, {"complex64", mx::complex64},
  };
  auto found = dtypes.find(name.get<std::string>());
  if (found == dtypes.end()) fail("it has an unknown dtype");
  return found->second;
}

const Json& list(const Json& data) {
  if (!data.is_array()) fail("it has a ", data.type_name(), " in place of a list");
  return data;
}

size_t Decoder::symbol(const Json& name) { return symbol_index(symbols_, name.get<std::string>()); }

size_t Decoder::array(const Json& index) const {
  if (!index.is_number_unsigned() || index.get<size_t>() >= arrays_) fail("it names a register that does not exist");
  return index.get<size_t>();
}

std::vector<size_t> Decoder::arrays(const Json& indices) const {
  std::vector<size_t> found;
  for (const auto& index : list(indices)) found.push_back(array(index));
  return found;
}

Operand<Number> Decoder::number(const Json& expression) {
  return [parsed = Expression(Node(expression, "size"), &symbols_)](const Frame& frame) {
    return parsed.evaluate_by_index(frame.scalars);
  };
}

Block Decoder::block(const Json& steps) {
  static const Builders builders = [] {
    Builders all = primitives();
    all.merge(statements());
    return all;
  }();
  Block block;
  for (const auto& step : list(steps)) {
    auto name = step.at(0).get<std::string>();
    auto builder = builders.find(name);
    if (builder == builders.end()) fail("it has the unknown primitive ", name);
    Instruction instruction{arrays(step.at(1)), list(step.at(2)),
                            step.at(3).get<bool>() ? host_stream() : device_stream()};
    block.entries.push_back({builder->second(*this, instruction), arrays(step.at(4))});
  }
  return block;
}

}  // namespace pomona::mlx
