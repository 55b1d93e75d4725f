#include "core/model.h"

#include <executorch/extension/memory_allocator/malloc_memory_allocator.h>
#include <executorch/extension/named_data_map/merged_data_map.h>
#include <executorch/extension/tensor/tensor_ptr.h>
#include <executorch/runtime/executor/program.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <optional>
#include <utility>

#include "core/data_file.h"
#include "core/storage/checksums.h"

namespace pomona {
namespace {

using executorch::extension::FileDataLoader;
using executorch::extension::MallocMemoryAllocator;
using executorch::extension::merged_data_map::MergedDataMap;

// A method with no delegate of ours has its signature in the named data, under this and then its own name.
const std::string kSignaturePrefix = std::string(kSignatureKey) + ".";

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

// The .ptd files that pomona.save wrote for ExecuTorch's own external constants.
std::set<std::filesystem::path> constant_files(const std::filesystem::path& path, const std::filesystem::path& folder) {
  const std::string stem = path.filename().string() + ".";
  std::set<std::filesystem::path> found;
  std::error_code unlisted;  // A file that is needed is missed by name later.
  for (const auto& entry : std::filesystem::directory_iterator(folder, unlisted)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(stem) && name.substr(stem.size()).ends_with(".ptd")) found.insert(entry.path());
  }
  return found;
}

uint32_t checksum_of(const Value& value, uint32_t before) {
  const std::string described = written(value);
  const uint32_t checksum = crc32({reinterpret_cast<const uint8_t*>(described.data()), described.size()}, before);
  auto* array = std::get_if<Array>(&value);
  if (!array) return checksum;
  const Array dense = array->is_dense() ? *array : converted(*array, array->dtype);
  return crc32({static_cast<const uint8_t*>(dense.data), dense.nbytes()}, checksum);
}

// The inputs of one call, as ExecuTorch takes them. An output may be one of them.
struct Inputs {
  std::vector<Value> values;
  std::vector<executorch::extension::TensorPtr> tensors = {};
  std::list<executorch::aten::ArrayRef<char>> texts = {};

  et::EValue lend(size_t index, const std::vector<uint8_t>& order, bool is_mutated) {
    Value& value = values[index];
    if (auto* flag = std::get_if<bool>(&value)) return *flag;
    if (auto* integer = std::get_if<int64_t>(&value)) return *integer;
    if (auto* number = std::get_if<double>(&value)) return *number;
    if (auto* text = std::get_if<std::string>(&value)) return &texts.emplace_back(text->data(), text->size());
    auto* array = std::get_if<Array>(&value);
    if (!array) return {};
    if (order.size() != array->shape.size()) fail("Input ", index, " needs ", order.size(), " dimensions.");
    if (std::ranges::any_of(array->shape, [](int64_t size) { return size > INT32_MAX; })) {
      fail("Input ", index, " has a dimension past ExecuTorch's limit of 2^31 - 1.");
    }
    if (is_mutated || !array->is_dense(order)) *array = converted(*array, array->dtype, order);
    std::vector<executorch::aten::SizesType> shape(array->shape.begin(), array->shape.end());
    auto type = dtype_called(array->dtype).type;
    return *tensors.emplace_back(
        executorch::extension::make_tensor_ptr(std::move(shape), array->data, order, {}, type));
  }
};

}  // namespace

struct Model::File {
  std::timed_mutex mutex;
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
  MallocMemoryAllocator persistent, temporary;
  std::optional<et::MemoryManager> memory;
  std::optional<et::Method> loaded;
  std::vector<std::vector<uint8_t>> dim_orders;  // For each tensor input, the order of its axes in memory.
  std::optional<Signature> signature;
  Inputs inputs;

  // In its arenas. Only a signature can tell that it does not.
  bool may_hold_state() const { return !signature || signature->has_outside_state; }

  void set_input(size_t index) {
    bool is_mutated = signature && std::ranges::count(signature->mutated_inputs, index);
    et::EValue value = inputs.lend(index, dim_orders[index], is_mutated);
    if (signature && value.isInt()) {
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

Model::Model(const std::filesystem::path& path, const std::filesystem::path& sidecar_dir, const std::string& compute)
    : file_(std::make_shared<File>()) {
  session_.sidecar_dir = sidecar_dir;
  session_.coreai.compute = compute;
  Session::Scope scope(session_);
  verify_checksum(path, "It");
  file_->loader.emplace(checked(FileDataLoader::from(path.c_str())));
  auto program = et::Program::load(&*file_->loader, et::Program::Verification::InternalConsistency);
  if (!program.ok()) fail("It is truncated or damaged, or is no .pte file. ", session_.error);
  file_->program.emplace(std::move(*program));

  std::vector<const et::NamedDataMap*> stores;
  for (const auto& each : constant_files(path, sidecar_dir)) stores.push_back(file_->data.emplace_back(each).store());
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
  if (!compute.empty() && session_.coreai.placements.empty()) {
    fail("It has no Core AI delegate, and compute= is for those.");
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
  method->memory.emplace(&method->persistent, &*method->planned, &method->temporary);
  const et::NamedDataMap* constants = file_->constants ? &*file_->constants : nullptr;
  method->loaded.emplace(checked(file_->program->load_method(name.c_str(), &*method->memory, nullptr, constants)));
  for (size_t i = 0; i < meta.num_inputs(); ++i) {
    auto& order = method->dim_orders.emplace_back();
    if (checked(meta.input_tag(i)) != et::Tag::Tensor) continue;
    auto tensor = checked(meta.input_tensor_meta(i));
    order.assign(tensor.dim_order().begin(), tensor.dim_order().end());
  }
  if (auto found = session_.signatures.find(name); found != session_.signatures.end()) {
    const std::string& sealed = found->second;
    method->signature = Signature::from_bytes({reinterpret_cast<const uint8_t*>(sealed.data()), sealed.size()});
  }
  return method;
}

std::vector<std::string> Model::methods() const {
  std::vector<std::string> names;
  for (const auto& [name, method] : methods_) names.push_back(name);
  return names;
}

Model::Method& Model::find(const std::string& name) const {
  auto found = methods_.find(name);
  if (found == methods_.end()) {
    fail("The model has no method ", written(name), ". It has: ", joined(methods(), ", ", std::identity()), ".");
  }
  return *found->second;
}

const Signature* Model::signature(const std::string& method) const {
  const auto& found = find(method).signature;
  return found ? &*found : nullptr;
}

size_t Model::input_count(const std::string& method) const { return find(method).dim_orders.size(); }

bool Model::is_one_delegate(const std::string& method, const char* backend) const {
  et::MethodMeta meta = find(method).loaded->method_meta();
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"  // It is experimental.
  return meta.num_instructions() == 1 && meta.uses_backend(backend);
#pragma GCC diagnostic pop
}

std::vector<Value> Model::run(const std::string& name, std::vector<Value> inputs) {
  Method& method = find(name);
  if (inputs.size() != method.dim_orders.size()) fail(name, " takes ", method.dim_orders.size(), " input(s).");
  if (method.signature) method.signature->admit(inputs);
  session_.require_whole();
  Session::Scope scope(session_);
  if (session_.history) {
    for (const Value& each : inputs) session_.history = checksum_of(each, *session_.history);
  }
  method.inputs = {std::move(inputs)};
  for (size_t i = 0; i < method.dim_orders.size(); ++i) method.set_input(i);
  uint64_t writes = session_.writes();
  et::Error error = method.loaded->execute();
  // ExecuTorch does not tell whether it had written a buffer of its own by then.
  bool may_have_written = session_.writes() != writes || (method.signature && method.may_hold_state());
  if (error != et::Error::Ok && may_have_written) session_.begin_write();
  check(error);
  std::vector<Value> outputs;
  outputs.reserve(method.loaded->outputs_size());
  for (size_t i = 0; i < method.loaded->outputs_size(); ++i) outputs.push_back(value_of(method.loaded->get_output(i)));
  return outputs;
}

std::unique_lock<std::timed_mutex> Model::lock() const {
  fork_guard_.require("this model");  // A forked process may have inherited the lock held.
  std::unique_lock held(file_->mutex, std::try_to_lock);
  while (!held && !held.try_lock_for(std::chrono::milliseconds(50))) check_interruption_in_wait();
  return held;
}

void Model::reset() {
  Session::Scope scope(session_);
  session_.begin_write();
  for (auto& [name, method] : methods_) {
    if (method->may_hold_state()) method = load(name);  // Nothing else restores the buffers that ExecuTorch holds.
  }
  session_.reset();
}

std::unique_ptr<Model> Model::fork() const {
  std::unique_ptr<Model> forked(new Model(file_, session_.fork()));
  Session::Scope scope(forked->session_);
  for (const auto& [name, method] : methods_) {
    auto& own = forked->methods_[name] = method->may_hold_state() ? forked->load(name) : method;
    if (own == method) continue;
    auto source = method->arenas.begin();
    for (Arena& arena : own->arenas) arena.copy_from(*source++);
  }
  return forked;
}

}  // namespace pomona
