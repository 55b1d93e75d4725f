#include "core/signature.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"

namespace pomona {
namespace {

constexpr uint32_t kNewestVersion = 2;

Slot read_input(const Node& node) {
  Slot slot{node["name"].text(), node["dtype"].text_or_empty(), read_shape(node["shape"])};
  if (node["symbolic"].flag()) {
    slot.number.emplace(node["value"]);
  } else {
    slot.constant = node["value"].constant();
  }
  return slot;
}

// The dimension that `size` gives.
int64_t dimension(const Symbol& symbol, int64_t size) {
  int64_t result;
  if (__builtin_mul_overflow(symbol.scale, size, &result) || __builtin_add_overflow(result, symbol.offset, &result)) {
    return (symbol.scale < 0) == (size < 0) ? INT64_MAX : INT64_MIN;
  }
  return result;
}

Symbol read_symbol(const Node& node, const std::vector<Slot>& inputs) {
  Symbol symbol{node["name"].text(),     node["input"].index(inputs.size()), {},
                node["scale"].integer(), node["offset"].integer(),           node["min"].integer(),
                node["max"].integer()};
  const Slot& slot = inputs[symbol.input];
  if (!node["axis"].is_null()) symbol.axis = node["axis"].index(slot.shape.size());
  if (!symbol.scale || symbol.axis.has_value() == slot.dtype.empty()) {
    fail("a size comes from a dimension that no input has");
  }
  return symbol;
}

// A tree is nil for a leaf, and else [kind, keys, children].
void name_leaves(const Node& tree, const std::string& place, std::vector<std::string>& names) {
  if (tree.is_null()) return names.push_back(place.empty() ? "0" : place);
  std::vector<Node> parts = tree.items(3), children = parts[2].items();
  std::vector<Node> keys = parts[1].is_null() ? std::vector<Node>() : parts[1].items(children.size());
  for (size_t i = 0; i < children.size(); ++i) {
    std::string key = keys.empty()        ? std::to_string(i)
                      : keys[i].is_text() ? keys[i].text()
                                          : written(keys[i].constant());
    name_leaves(children[i], place.empty() ? key : place + "." + key, names);
  }
}

std::string written_number(Number number) {
  return std::visit([](auto each) { return written(Value(each)); }, number);
}

// A slot's type in words, such as "int64[1, 4..256]".
std::string describe(const Slot& slot, const std::vector<Symbol>& symbols) {
  if (slot.dtype.empty()) return slot.number ? "a number" : written(slot.constant);
  Sizes least, most;
  for (const Symbol& each : symbols) least[each.name] = each.min, most[each.name] = each.max;
  auto span = [&](const Expression& size) -> std::string {
    try {
      std::string low = written_number(size.evaluate(least)), high = written_number(size.evaluate(most));
      return low == high ? low : low + ".." + high;
    } catch (const Error&) {  // The size depends on the data.
      return "?";
    }
  };
  return slot.dtype + "[" + joined(slot.shape, ", ", span) + "]";
}

std::optional<Number> number_in(const Value& value) {
  if (auto* integer = std::get_if<int64_t>(&value)) return *integer;
  if (auto* number = std::get_if<double>(&value)) return *number;
  if (auto* flag = std::get_if<bool>(&value)) return int64_t{*flag};
  return std::nullopt;
}

void check_type(const Slot& slot, const Value& given, const std::vector<Symbol>& symbols) {
  auto* array = std::get_if<Array>(&given);
  if (slot.dtype.empty() ? !array && (!slot.number || number_in(given))
                         : array && array->dtype == slot.dtype && array->shape.size() == slot.shape.size()) {
    return;
  }
  constexpr const char* kTypes[] = {"NoneType", "bool", "int", "float", "str"};  // In the order of Value.
  fail("Input ", written(slot.name), " is ", array ? written(given) : std::string("of type ") + kTypes[given.index()],
       ", expected ", describe(slot, symbols), ".");
}

int64_t size_of(const Symbol& symbol, const Slot& slot, const Value& given) {
  auto* actual = symbol.axis ? &std::get<Array>(given).shape[*symbol.axis] : std::get_if<int64_t>(&given);
  if (!actual) fail("Input ", written(slot.name), " is ", written(given), ", expected an int.");
  if (auto size = symbol.solve(*actual)) return *size;
  fail(symbol.axis ? "Dimension " + std::to_string(*symbol.axis) + " of input " : "Input ", written(slot.name), " is ",
       *actual, ", outside the exported range ", dimension(symbol, symbol.min), " to ", dimension(symbol, symbol.max),
       symbol.scale == 1 ? "" : " in steps of " + std::to_string(symbol.scale), ".");
}

void check_value(const Slot& slot, const Value& given, const Sizes& sizes) {
  if (auto* array = std::get_if<Array>(&given)) {
    Shape shape = evaluate(slot.shape, sizes);
    if (array->shape == shape) return;
    fail("Input ", written(slot.name), " has shape ", written(array->shape), ", expected ", written(shape), ".");
  }
  if (slot.number && real(scalar_operator("eq").apply(*number_in(given), slot.number->evaluate(sizes)))) return;
  std::string expected = slot.number ? written_number(slot.number->evaluate(sizes)) : written(slot.constant);
  // By their texts, a constant 1 is not 1.0 or True, nor is 0.0 -0.0, but NaN is NaN.
  if (!slot.number && written(given) == expected) return;
  fail("Input ", written(slot.name), " is ", written(given), ", but the model was exported for ", expected, ".");
}

bool are_equal(const Array& a, const Array& b) {
  if (a.dtype != b.dtype || a.shape != b.shape) return false;
  if (a.data == b.data && a.strides == b.strides) return true;
  return !std::memcmp(converted(a, a.dtype).data, converted(b, b.dtype).data, a.nbytes());
}

}  // namespace

std::optional<int64_t> Symbol::solve(int64_t actual) const {
  __int128 span = __int128(actual) - offset, size = span / scale;
  if (span % scale || size < min || size > max) return std::nullopt;
  return int64_t(size);
}

Signature Signature::read(const Node& node, bool has_guards) {
  Signature signature;
  auto& inputs = signature.inputs = node["inputs"].each(read_input);
  auto input = [&](const Node& index) { return index.index(inputs.size()); };
  auto tensor = [&](const Node& index) {
    if (inputs[input(index)].dtype.empty()) fail("it takes a number for a tensor");
    return input(index);
  };
  signature.symbols = node["symbols"].each([&](const Node& each) { return read_symbol(each, inputs); });
  signature.mutated_inputs = node["mutated_inputs"].each(tensor);

  std::vector<std::string> places;
  name_leaves(node["output_tree"], "", places);
  for (const Node& each : node["outputs"].items()) {
    size_t index = signature.outputs.size();
    signature.outputs.push_back(
        {index < places.size() ? places[index] : std::to_string(index), each["dtype"].text_or_empty()});
  }
  auto outside = node["outside_buffers"].each(&Node::text);
  for (const Node& each : node["state"].items()) {
    signature.has_outside_state |= std::ranges::count(outside, each["name"].text()) > 0;
  }
  if (!has_guards) return signature;
  signature.guards = node["guards"].each(Condition::read);
  signature.optional_inputs = node["optional_inputs"].each(input);
  signature.tied_inputs = node["tied_inputs"].each([&](const Node& pair) {
    std::vector<Node> both = pair.items(2);
    return std::pair(tensor(both[0]), tensor(both[1]));
  });
  return signature;
}

Signature Signature::from_bytes(Bytes data) {
  Signature signature;
  read_document(data, "method signature", "PSIG", kNewestVersion,
                [&](const Node& body, uint32_t version) { signature = read(body, version >= 2); });
  return signature;
}

Sizes Signature::bind(std::span<const Value> given) const {
  if (given.size() != inputs.size()) fail("The model takes ", inputs.size(), " input(s), got ", given.size(), ".");
  for (size_t i = 0; i < inputs.size(); ++i) check_type(inputs[i], given[i], symbols);
  Sizes sizes;
  for (const Symbol& each : symbols) sizes[each.name] = size_of(each, inputs[each.input], given[each.input]);
  for (size_t i = 0; i < inputs.size(); ++i) check_value(inputs[i], given[i], sizes);
  for (const Condition& guard : guards) {
    if (!guard.holds(sizes)) fail(guard.message);
  }
  return sizes;
}

void Signature::admit(std::span<Value> given) const {
  for (size_t index : optional_inputs) {
    if (index >= given.size() || !std::holds_alternative<std::monostate>(given[index])) continue;
    check_type(inputs[0], given[0], symbols);
    if (auto* first = std::get_if<Array>(&given[0]))
      given[index] = converted({first->dtype, first->shape, {}}, first->dtype);
  }
  bind(given);
  for (auto [ignored, read] : tied_inputs) {
    if (are_equal(std::get<Array>(given[ignored]), std::get<Array>(given[read]))) continue;
    fail("The inputs ", written(inputs[ignored].name), " and ", written(inputs[read].name),
         " differ, but were one tensor at export, so the model reads only the second. Export it with a tensor of its "
         "own for each.");
  }
}

std::vector<std::optional<size_t>> match_arguments(const std::string& method,
                                                   const std::vector<std::string>& parameters,
                                                   const std::vector<std::string>& optional, size_t positional,
                                                   const std::vector<std::string>& keywords) {
  std::vector<std::optional<size_t>> arguments(parameters.size());
  bool fits = true;
  for (size_t i = 0; i < positional + keywords.size() && fits; ++i) {
    size_t place = i < positional ? i : std::ranges::find(parameters, keywords[i - positional]) - parameters.begin();
    fits = place < parameters.size() && !arguments[place];
    if (fits) arguments[place] = i;
  }
  for (size_t place = 0; place < parameters.size(); ++place) {
    fits &= arguments[place] || std::ranges::count(optional, parameters[place]);
  }
  if (fits) return arguments;
  std::string given = joined(keywords, ", ", std::identity());
  if (positional || keywords.empty()) given = message(positional, keywords.empty() ? "" : " and ", given);
  fail(method, " takes ", parameters.size(), " input(s) (", joined(parameters, ", ", std::identity()), "), got ", given,
       ".");
}

}  // namespace pomona
