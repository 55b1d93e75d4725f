// Runs one Core AI partition, on the state of a session.
#pragma once

#include "coreai/calls.h"
#include "coreai/loading.h"

namespace pomona::coreai {

class Engine {
 public:
  // `store` is the .pte's named data, or null. It is not used after this returns.
  Engine(Bytes payload, const Store* store, Session& session);

  // `arguments` are the inputs, and then the outputs.
  void execute(et::Span<et::EValue*> arguments, Session& session) const;

 private:
  // An argument of a function: which input, state or extent it is.
  struct Parameter {
    enum class Kind { kInput, kState, kExtent };

    std::string name;
    Kind kind;
    size_t index;
  };

  struct Function {
    Handle handle;
    std::vector<Parameter> parameters;
    bool writes_state = false;
  };

  Function load(const Variant& variant) const;
  std::optional<Parameter> describe(const PomonaArgument& found, const Variant& variant) const;
  const Function& function_of(const Variant& variant) const;
  const Handle& held(size_t state, const Variant& variant, Session& session) const;
  void run(Call& call, std::span<const Value> inputs, Session& session, const Receiver& output) const;

  Manifest manifest_;
  std::shared_ptr<const LoadedAsset> asset_;
  // One for each variant, loaded on first use, since each may hold its own copy of the weights.
  mutable std::vector<Function> functions_;
  std::vector<Array> initial_;  // For each state, with no data if it starts as zeros.
  std::vector<std::string> state_keys_, output_names_;
};

}  // namespace pomona::coreai
