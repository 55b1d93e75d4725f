// Turns the steps of a payload into closures, once, so that a call touches no string.
#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <tuple>
#include <type_traits>

#include "core/expression.h"
#include "mlx_backend/frame.h"

namespace pomona::mlx {

using Json = nlohmann::json;

template <typename T>
using Operand = std::function<T(const Frame&)>;

mx::Dtype dtype_named(const Json& name);
const Json& list(const Json& data);

class Decoder {
 public:
  explicit Decoder(size_t arrays) : arrays_(arrays) {}

  size_t array_count() const { return arrays_; }
  size_t symbol_count() const { return symbols_.size(); }
  size_t symbol(const Json& name);
  size_t array(const Json& index) const;
  std::vector<size_t> arrays(const Json& indices) const;
  Operand<Number> number(const Json& expression);
  Block block(const Json& steps);

  // The C++ type of a primitive's parameter says how its argument is stored.
  template <typename T>
  Operand<T> operand(const Json& data) {
    if constexpr (std::is_same_v<T, mx::array>) {
      return [index = array(data)](const Frame& frame) { return frame.at(index); };
    } else if constexpr (std::is_same_v<T, std::optional<mx::array>>) {
      if (data.is_null()) return [](const Frame&) { return std::nullopt; };
      return operand<mx::array>(data);
    } else if constexpr (std::is_same_v<T, mx::Dtype>) {
      return [dtype = dtype_named(data)](const Frame&) { return dtype; };
    } else if constexpr (std::is_same_v<T, Number>) {
      return number(data);
    } else if constexpr (std::is_same_v<T, int>) {
      return [value = number(data)](const Frame& frame) { return extent(value(frame)); };
    } else if constexpr (std::is_arithmetic_v<T>) {
      return [value = number(data)](const Frame& frame) { return T(real(value(frame))); };
    } else {
      std::vector<Operand<typename T::value_type>> items;
      for (const auto& item : list(data)) items.push_back(operand<typename T::value_type>(item));
      return [items](const Frame& frame) {
        T values;
        for (const auto& item : items) values.push_back(item(frame));
        return values;
      };
    }
  }

 private:
  size_t arrays_;
  SymbolTable symbols_;
};

// One stored step: [name, results, arguments, on_host, last uses].
struct Instruction {
  std::vector<size_t> results;
  const Json& arguments;
  mx::Stream stream;
};

using Builder = std::function<Step(Decoder&, const Instruction&)>;
using Builders = std::map<std::string, Builder>;

Builders primitives();  // Arrays in, one array out.
Builders statements();  // Scalars, checks, control flow, draws and collectives.

}  // namespace pomona::mlx
