#include "core/model.h"

#include <executorch/extension/memory_allocator/malloc_memory_allocator.h>
#include <executorch/extension/named_data_map/merged_data_map.h>
#include <executorch/runtime/executor/program.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "core/data_file.h"

namespace pomona {
namespace {

using executorch::extension::FileDataLoader;
using executorch::extension::MallocMemoryAllocator;
using executorch::extension::merged_data_map::MergedDataMap;

// A method with no delegate of ours has its signature in the named data, under this and then its own name.
const std::string kSignaturePrefix = std::string(kSignatureKey) + ".";
constexpr uint32_t kSignatureVersion = 2;

// Call it inside the session's scope.
void check(et::Error error) {
  if (error == et::Error::Ok) return;
  Session& session = *Session::current();
  if (session.interruption) std::rethrow_exception(std::exchange(session.interruption, nullptr));
  if (session.error.empty()) fail("ExecuTorch failed with ", et::to_string(error), ".");
  fail(session.error);
}

template <typename T>
T checked(et::Result<T> result) {
  check(result.error());
  return std::move(*result);
}

// Memory that ExecuTorch planned for the largest sizes. A page of it costs nothing until a call writes to it.
class Arena {
 public:
  explicit Arena(size_t size) : size_(std::max<size_t>(size, 1)) {
    void* start = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) fail("There is no room for the ", size, " bytes that its largest sizes need.");
    data_ = static_cast<uint8_t*>(start);
  }
  Arena(const Arena&) = delete;
  ~Arena() { munmap(data_, size_); }

  et::Span<uint8_t> span() const { return {data_, size_}; }

  void copy_from(const Arena& other) {
    const size_t page = getpagesize();
    for (size_t at = 0; at < size_; at += page) {
      size_t length = std::min(page, size_ - at);
      if (std::memcmp(data_ + at, other.data_ + at, length)) std::memcpy(data_ + at, other.data_ + at, length);
    }
  }

 private:
  size_t size_;
  uint8_t* data_;
};

// Whether the method mutates a buffer that ExecuTorch holds, in its planned memory.
bool has_outside_state(const std::string& signature) try {
  Bytes sealed(reinterpret_cast<const uint8_t*>(signature.data()), signature.size());
  auto body = nlohmann::json::from_msgpack(open_envelope(sealed, "method signature", "PSIG", kSignatureVersion));
  const auto& outside = body.at("outside_buffers");
  return std::ranges::any_of(body.at("state"), [&](const auto& slot) {
    return std::find(outside.begin(), outside.end(), slot.at("name")) != outside.end();
  });
} catch (const nlohmann::json::exception& error) {
  fail("The method signature is damaged: ", error.what());
}

}  // namespace

struct Model::File {
  std::optional<FileDataLoader> loader;
  std::optional<et::Program> program;
  std::list<DataFile> data;
  std::optional<MergedDataMap> constants;
};

struct Model::Method {
  std::shared_ptr<File> file;
  std::list<Arena> arenas;
  std::vector<et::Span<uint8_t>> spans;
  std::optional<et::HierarchicalAllocator> planned;
  MallocMemoryAllocator lasting, temporary;
  std::optional<et::MemoryManager> memory;
  std::optional<et::Method> loaded;
  std::vector<std::vector<uint8_t>> dim_orders;
  bool has_signature = false;
  bool may_hold_state = true;  // In its arenas. Only a signature can tell that it does not.

  void set_input(size_t index, const et::EValue& value) {
    if (has_signature && value.isInt()) {
      // ExecuTorch stores an int input that varies as None, and has no other way to give it a value.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
      loaded->mutable_input(index) = value;
#pragma GCC diagnostic pop
    }
    check(loaded->set_input(value, index));
  }
};

Model::Model(std::shared_ptr<File> file, Session session) : file_(std::move(file)), session_(std::move(session)) {}

Model::Model(const std::filesystem::path& path, const std::vector<std::filesystem::path>& data,
             const std::filesystem::path& sidecar_dir)
    : file_(std::make_shared<File>()) {
  session_.sidecar_dir = sidecar_dir;
  Session::Scope scope(session_);
  file_->loader.emplace(checked(FileDataLoader::from(path.c_str())));
  auto program = et::Program::load(&*file_->loader, et::Program::Verification::InternalConsistency);
  if (!program.ok()) fail("It is truncated or damaged, or is no .pte file. ", session_.error);
  file_->program.emplace(std::move(*program));

  std::vector<const et::NamedDataMap*> stores;
  for (const auto& each : data) stores.push_back(file_->data.emplace_back(each).store());
  if (!stores.empty()) file_->constants.emplace(checked(MergedDataMap::load({stores.data(), stores.size()})));

  auto named = file_->program->get_named_data_map();
  for (size_t i = 0; i < file_->program->num_methods(); ++i) {
    std::string name = checked(file_->program->get_method_name(i)), key = kSignaturePrefix + name;
    for (uint32_t place = 0; named.ok() && place < checked((*named)->get_num_keys()); ++place) {
      if (key != checked((*named)->get_key(place))) continue;
      auto data = checked((*named)->get_data(key));
      session_.signatures[name].assign(static_cast<const char*>(data.data()), data.size());
    }
    methods_[name] = load(name);
  }
}

std::shared_ptr<Model::Method> Model::load(const std::string& name) {
  auto method = std::make_shared<Method>();
  method->file = file_;
  auto meta = checked(file_->program->method_meta(name.c_str()));
  for (size_t i = 0; i < meta.num_memory_planned_buffers(); ++i) {
    method->spans.push_back(method->arenas.emplace_back(checked(meta.memory_planned_buffer_size(i))).span());
  }
  method->planned.emplace(et::Span(method->spans.data(), method->spans.size()));
  method->memory.emplace(&method->lasting, &*method->planned, &method->temporary);
  const et::NamedDataMap* constants = file_->constants ? &*file_->constants : nullptr;
  method->loaded.emplace(checked(file_->program->load_method(name.c_str(), &*method->memory, nullptr, constants)));
  for (size_t i = 0; i < meta.num_inputs(); ++i) {
    auto& order = method->dim_orders.emplace_back();
    if (checked(meta.input_tag(i)) != et::Tag::Tensor) continue;
    auto tensor = checked(meta.input_tensor_meta(i));
    order.assign(tensor.dim_order().begin(), tensor.dim_order().end());
  }
  if (auto found = session_.signatures.find(name); found != session_.signatures.end()) {
    method->has_signature = true;
    method->may_hold_state = has_outside_state(found->second);
  }
  return method;
}

std::vector<std::string> Model::methods() const {
  std::vector<std::string> names;
  for (const auto& [name, method] : methods_) names.push_back(name);
  return names;
}

const std::vector<std::vector<uint8_t>>& Model::dim_orders(const std::string& method) const {
  return methods_.at(method)->dim_orders;
}

std::vector<et::EValue> Model::run(const std::string& name, std::span<const et::EValue> inputs) {
  session_.require_whole();
  Session::Scope scope(session_);
  Method& method = *methods_.at(name);
  if (inputs.size() != method.dim_orders.size()) fail(name, " takes ", method.dim_orders.size(), " input(s).");
  for (size_t i = 0; i < inputs.size(); ++i) method.set_input(i, inputs[i]);
  uint64_t writes = session_.writes();
  et::Error error = method.loaded->execute();
  // ExecuTorch does not tell whether it had written a buffer of its own by then.
  bool may_have_written = session_.writes() != writes || (method.has_signature && method.may_hold_state);
  if (error != et::Error::Ok && may_have_written) session_.begin_write();
  check(error);
  std::vector<et::EValue> outputs(method.loaded->outputs_size());
  check(method.loaded->get_outputs(outputs.data(), outputs.size()));
  return outputs;
}

void Model::reset() {
  Session::Scope scope(session_);
  session_.begin_write();
  for (auto& [name, method] : methods_) {
    if (method->may_hold_state) method = load(name);  // Nothing else restores the buffers that ExecuTorch holds.
  }
  session_.reset();
}

std::unique_ptr<Model> Model::fork() const {
  std::unique_ptr<Model> twin(new Model(file_, session_.fork()));
  Session::Scope scope(twin->session_);
  for (const auto& [name, method] : methods_) {
    auto& own = twin->methods_[name] = method->may_hold_state ? twin->load(name) : method;
    if (own == method) continue;
    auto source = method->arenas.begin();
    for (Arena& arena : own->arenas) arena.copy_from(*source++);
  }
  return twin;
}

}  // namespace pomona
