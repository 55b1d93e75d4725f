#include "c/model.h"

#include <executorch/runtime/platform/runtime.h>

#include <algorithm>
#include <cstring>

#include "c/handles.h"
#include "core/kernels.h"
#include "coreai/backend.h"
#include "coreai/driver.h"

namespace pomona {
namespace {

Value from_c(const PomonaValue& value) {
  // clang-format off
  switch (value.kind) {
    case kPomonaBool: return value.integer != 0;
    case kPomonaInt: return value.integer;
    case kPomonaDouble: return value.number;
    case kPomonaText: return std::string(value.text);
    case kPomonaTensor: return coreai::array_of(value.array);
    default: return {};
  }
  // clang-format on
}

PomonaValue to_c(const Value& value) {
  PomonaValue result{};
  result.kind = PomonaKind(value.index());  // They are in one order.
  if (auto* flag = std::get_if<bool>(&value)) result.integer = *flag;
  if (auto* integer = std::get_if<int64_t>(&value)) result.integer = *integer;
  if (auto* number = std::get_if<double>(&value)) result.number = *number;
  if (auto* text = std::get_if<std::string>(&value)) result.text = text->c_str();
  if (auto* array = std::get_if<Array>(&value)) result.array = coreai::lent(*array);
  return result;
}

void give_text(const Value& text, void* context, PomonaValueReceiver receive) {
  PomonaValue value = to_c(text);
  receive(context, &value);
}

// The method's inputs in order, with None for an optional one that was left out.
std::vector<Value> arranged(const Model& model, const std::string& method, std::span<const PomonaValue> given) {
  const Signature* signature = model.signature(method);
  std::vector<std::string> names, optional, keywords;
  for (size_t i = 0; i < model.input_count(method); ++i) {
    names.push_back(signature ? signature->inputs.at(i).name : std::to_string(i));
    if (signature && std::ranges::count(signature->optional_inputs, i)) optional.push_back(names.back());
  }
  for (const PomonaValue& each : given) {
    if (!each.name && !keywords.empty()) fail("An input that is given by its place follows one that is named.");
    if (each.name) keywords.push_back(each.name);
  }
  std::vector<Value> inputs;
  for (auto argument : match_arguments(method, names, optional, given.size() - keywords.size(), keywords)) {
    inputs.push_back(argument ? from_c(given[*argument]) : Value());
  }
  return inputs;
}

void lack_core_ai(PomonaDevice*, PomonaReply* reply) {
  reply->fail(reply, "Core AI needs OS 27 or later, on a device and not a simulator, and an app built with its SDK.");
}

}  // namespace
}  // namespace pomona

using namespace pomona;

char* pomona_register_backends(const PomonaDriver* driver) {
  return reporting([&] {
    et::runtime_init();
    capture_log();
    register_kernels();
    PomonaDriver lacking{};
    lacking.device = lack_core_ai;
    if (coreai::register_backend(driver ? *driver : lacking) != et::Error::Ok) {
      fail("ExecuTorch did not accept pomona's backends.");
    }
  });
}

char* pomona_model_load(const char* path, const char* sidecar_dir, const char* compute, PomonaModel** loaded) {
  auto load = [&] {
    if (!std::filesystem::is_regular_file(path)) {
      fail(std::filesystem::is_directory(path) ? "it is a folder." : "there is no such file.");
    }
    *loaded = new PomonaModel{std::make_unique<Model>(path, sidecar_dir, compute)};
  };
  return reporting(load, message(path, ": "));
}

char* pomona_model_fork(const PomonaModel* self, PomonaModel** forked) {
  return reporting([&] {
    auto held = self->model->lock();
    *forked = new PomonaModel{self->model->fork()};
  });
}

void pomona_model_free(PomonaModel* self) { delete self; }

void pomona_model_methods(const PomonaModel* self, void* context, PomonaValueReceiver receive) {
  for (const auto& name : self->model->methods()) give_text(name, context, receive);
}

void pomona_model_assets(const PomonaModel* self, void* context, PomonaValueReceiver receive) {
  for (const auto& [names, kind] : self->model->session().coreai.assets) give_text(kind, context, receive);
}

char* pomona_model_run(PomonaModel* self, const char* method, const PomonaValue* inputs, size_t count, void* context,
                       PomonaValueReceiver receive) {
  return reporting([&] {
    Model& model = *self->model;
    auto held = model.lock();
    const std::vector<Value> results = model.run(method, arranged(model, method, {inputs, count}));
    const Signature* signature = model.signature(method);
    const size_t changed = signature ? signature->mutated_inputs.size() : 0;
    // A method that returns nothing is lowered with an output that eager does not have.
    for (size_t i = 0; i < (signature ? changed + signature->outputs.size() : results.size()); ++i) {
      std::string name = std::to_string(i);
      if (signature)
        name = (i < changed ? signature->inputs[signature->mutated_inputs[i]] : signature->outputs[i - changed]).name;
      PomonaValue value = to_c(results.at(i));
      value.name = name.c_str();
      value.is_changed_input = i < changed;
      receive(context, &value);
    }
  });
}

char* pomona_model_reset(PomonaModel* self) {
  return reporting([&] {
    auto held = self->model->lock();
    self->model->reset();
  });
}

void pomona_seed(uint64_t value) { seed(value); }
