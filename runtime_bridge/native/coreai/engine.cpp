#include "coreai/engine.h"

#include <algorithm>
#include <cstring>

namespace pomona::coreai {
namespace {

constexpr std::string_view kFailed = "failed";  // The output that says which check inside the graph did not hold.

// It stays with the driver, and so on the device, from call to call.
struct HeldState final : Buffer {
  Handle handle;

  explicit HeldState(Handle handle) : handle(std::move(handle)) {}
  std::unique_ptr<Buffer> copy() const override { return std::make_unique<HeldState>(driver::copy_state(handle)); }
};

bool is_mutated(const State& state) { return state.is_written && !std::ranges::count(state.shape, 0); }

Array initial_value(const State& state, const Store* store) {
  Array value{held_as(state.dtype), state.shape, dense_strides(state.shape)};
  if (!state.initial) return value;
  value = Array::allocate(value.dtype, value.shape);
  fetch(store, *state.initial, "the first value of " + written(state.name),
        [&](Bytes piece, size_t at) { std::ranges::copy(piece, static_cast<uint8_t*>(value.data) + at); });
  return value;
}

bool fits(const Slot& slot, const Array& found) {
  auto agrees = [](const Expression& size, int64_t actual) { return !size.is_number() || size.size({}) == actual; };
  return held_as(slot.dtype) == found.dtype && std::ranges::equal(slot.shape, found.shape, agrees);
}

void write_output(const Array& result, executorch::aten::Tensor& output) {
  std::vector<executorch::aten::SizesType> shape;
  for (int64_t size : result.shape) shape.push_back(size < 0 || size > INT32_MAX ? INT32_MAX : size);
  resize_output(output, {shape.data(), shape.size()});
  Array target = pomona::array_of(output);
  if (held_as(target.dtype) != held_as(result.dtype)) fail("Core AI returned an output of the wrong dtype.");
  copy(result, target);
}

}  // namespace

Engine::Engine(Bytes payload, const Store* store, Session& session)
    : manifest_(Manifest::from_bytes(payload)), asset_(load_asset(manifest_, store, session)) {
  for (const State& each : manifest_.state) {
    initial_.push_back(initial_value(each, store));
    state_keys_.push_back("coreai " + each.name);
  }
  functions_.resize(manifest_.variants.size());
  for (size_t i = 0; i < manifest_.signature.outputs.size(); ++i) output_names_.push_back(message("output_", i));
}

// What the manifest says that an argument is, unless it says otherwise than Core AI.
std::optional<Engine::Parameter> Engine::describe(const PomonaArgument& found, const Variant& variant) const {
  const std::string name = found.name;
  const Array array = array_of(found.array);
  auto only_if = [&](bool holds, Parameter::Kind kind, size_t index) {
    return holds ? std::optional(Parameter{name, kind, index}) : std::nullopt;
  };
  for (size_t i = 0; i < manifest_.state.size(); ++i) {
    const State& state = manifest_.state[i];
    if (name != state.argument) continue;
    bool is_alike = held_as(state.dtype) == array.dtype && state.shape == array.shape;
    return only_if(is_alike && found.is_state == is_mutated(state), Parameter::Kind::kState, i);
  }
  if (found.is_state) return std::nullopt;
  const auto& inputs = manifest_.signature.inputs;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (name == "input_" + std::to_string(i)) return only_if(fits(inputs[i], array), Parameter::Kind::kInput, i);
  }
  for (size_t i = 0; i < variant.extents.size(); ++i) {
    if (name != "extent_" + std::to_string(i)) continue;
    return only_if(array.dtype == "int32" && array.shape.size() == 1, Parameter::Kind::kExtent, i);
  }
  return std::nullopt;
}

// The function is checked against the manifest, because Core AI may abort on a wrong argument.
Engine::Function Engine::load(const Variant& variant) const {
  Function function;
  ptrdiff_t states = 0;
  bool is_described = true;
  try {
    function.handle = driver::load_function(asset_->model, variant.function, [&](const PomonaArgument& found) {
      auto parameter = describe(found, variant);
      if (parameter) function.parameters.push_back(std::move(*parameter));
      is_described &= parameter.has_value();
      states += found.is_state;
    });
  } catch (const DriverError& error) {
    fail("The function ", written(variant.function), " of ", asset_->name, " does not load: ", error.what());
  }
  if (!is_described || states != std::ranges::count_if(manifest_.state, is_mutated)) {
    fail("The Core AI payload is damaged: it does not describe the function ", written(variant.function), ".");
  }
  function.writes_state = states > 0;
  return function;
}

const Engine::Function& Engine::function_of(const Variant& variant) const {
  Function& function = functions_[&variant - &manifest_.variants[0]];
  if (!function.handle) function = load(variant);
  return function;
}

const Handle& Engine::held(size_t state, const Variant& variant, Session& session) const {
  auto& buffer = session.buffer(state_keys_[state]);
  if (!buffer) {
    const std::string& name = manifest_.state[state].argument;
    buffer = std::make_unique<HeldState>(driver::make_state(function_of(variant).handle, name, initial_[state]));
  }
  return static_cast<HeldState&>(*buffer).handle;
}

void Engine::run(Call& call, std::span<const Value> inputs, Session& session, const Receiver& output) const {
  const Variant& variant = call.variant();
  const Function& function = function_of(variant);
  std::vector<PomonaArgument> arguments;
  std::vector<Array> made;
  made.reserve(function.parameters.size());  // The arguments point into it.
  for (const auto& [name, kind, index] : function.parameters) {
    PomonaArgument& argument = arguments.emplace_back(PomonaArgument{name.c_str(), {}, nullptr, false});
    if (kind == Parameter::Kind::kState) {
      argument.held = held(index, variant, session).get();
      argument.is_state = is_mutated(manifest_.state[index]);
    } else if (kind == Parameter::Kind::kExtent) {
      argument.array =
          lent(made.emplace_back(converted({"int32", {call.length(variant.extents[index])}, {}}, "int32")));
    } else {
      const Array& input = std::get<Array>(inputs[index]);
      bool can_be_lent = input.dtype == held_as(input.dtype) && input.is_dense();
      argument.array = lent(can_be_lent ? input : made.emplace_back(converted(input, held_as(input.dtype))));
    }
  }

  int64_t code = 0;
  std::exception_ptr unwritten;  // A failed check comes first: it may be why an output does not fit.
  if (function.writes_state) session.begin_write();
  try {
    driver::run(function.handle, arguments, [&](const PomonaArgument& result) {
      if (result.name == kFailed) {
        Array codes = converted(array_of(result.array), "int64");
        if (codes.count()) code = *static_cast<int64_t*>(codes.data);
        return;
      }
      try {
        output(result);
      } catch (const Error&) {
        unwritten = std::current_exception();
      }
    });
  } catch (const DriverError& error) {
    fail("Core AI failed in ", written(variant.function), ": ", error.what());
  }
  session.end_write(function.writes_state && !code);  // A graph that fails a check keeps the old state.
  if (code)
    fail(uint64_t(code) <= variant.failures.size() ? variant.failures[code - 1] : "A check of the model failed.");
  if (unwritten) std::rethrow_exception(unwritten);
}

void Engine::execute(et::Span<et::EValue*> arguments, Session& session) const {
  session.require_whole();
  const size_t count = manifest_.signature.inputs.size();
  if (arguments.size() != count + output_names_.size() ||
      !std::all_of(arguments.begin() + count, arguments.end(), [](et::EValue* each) { return each->isTensor(); })) {
    fail("The Core AI payload belongs to another call.");
  }
  std::vector<Value> inputs;
  inputs.reserve(count);
  for (size_t i = 0; i < count; ++i) inputs.push_back(value_of(*arguments[i]));
  Call call(manifest_, inputs, [&](size_t state) {
    auto& buffer = session.buffer(state_keys_[state]);
    return buffer ? driver::read_state(static_cast<HeldState&>(*buffer).handle, "int64")
                  : converted(initial_[state], "int64");
  });

  std::vector<bool> is_written(output_names_.size());
  auto write = [&](std::string_view name, const Array& result) {
    size_t index = std::ranges::find(output_names_, name) - output_names_.begin();
    if (index == output_names_.size()) return;
    write_output(result, arguments[count + index]->toTensor());
    is_written[index] = true;
  };
  if (!call.variant().function.empty()) {
    run(call, inputs, session, [&](const PomonaArgument& result) { write(result.name, array_of(result.array)); });
  }
  for (size_t i = 0; i < output_names_.size(); ++i) {
    auto empty = call.variant().empty_outputs.find(output_names_[i]);
    if (empty != call.variant().empty_outputs.end()) {
      write(output_names_[i], {manifest_.signature.outputs[i].dtype, evaluate(empty->second, call.sizes()), {}});
    }
    if (!is_written[i]) fail("The Core AI payload is damaged: it names a wrong output: ", output_names_[i], ".");
  }
}

}  // namespace pomona::coreai
