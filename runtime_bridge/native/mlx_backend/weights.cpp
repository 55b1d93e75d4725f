#include "mlx_backend/weights.h"

#include <mlx/ops.h>

#include <cstring>

namespace pomona::mlx {
namespace {

mx::array from_payload(const Weight& weight) {
  if (weight.data.size() == weight.nbytes) return copied(weight.data.data(), weight.shape, weight.dtype);
  mx::array repeated = mx::broadcast_to(copied(weight.data.data(), {}, weight.dtype), weight.shape, host_stream());
  // An empty cache needs no memory until it is written. A kernel's operand is best laid out once.
  if (weight.state.empty()) repeated = mx::contiguous(repeated, false, host_stream());
  evaluate({repeated});
  return repeated;
}

void read_checked(const Weight& weight, const et::NamedDataMap* store, const std::string& sidecar, auto take) {
  std::string place = sidecar.empty() ? "The .pte" : "The sidecar \"" + sidecar + "\"";
  if (!store) fail(place, " was not found, or has no weights. Use pomona.load(), or pass data_path=.");
  uint32_t checksum = 0;
  size_t found = read_pieces(*store, weight.key, weight.nbytes, [&](Bytes piece, size_t at) {
    checksum = crc32(piece, checksum);
    take(piece, at);
  });
  if (found < weight.nbytes) {
    fail(place, " lacks the weight ", weight.key, ": it is truncated, or belongs to another model.");
  }
  if (found > weight.nbytes || checksum != weight.checksum) {
    fail(place, " is damaged or was changed: the weight ", weight.key, " does not match its checksum.");
  }
}

std::shared_ptr<mx::array> from_store(const Weight& weight, const et::NamedDataMap* store, const std::string& sidecar) {
  // A key is a hash of the type, shape and bytes. The map is never destroyed, because a model may outlive main().
  static auto& loaded = *new std::map<std::string, std::weak_ptr<mx::array>>;
  auto entry = loaded.find(weight.key);
  auto known = entry == loaded.end() ? nullptr : entry->second.lock();
  if (known && known->shape() == weight.shape && known->dtype() == weight.dtype) {
    read_checked(weight, store, sidecar, [](Bytes, size_t) {});  // A damaged file fails whatever else is loaded.
    return known;
  }
  mx::array array = allocated(weight.shape, weight.dtype);
  read_checked(weight, store, sidecar,
               [&](Bytes piece, size_t at) { std::memcpy(array.data<uint8_t>() + at, piece.data(), piece.size()); });
  // Whoever drops the last reference holds the backend's lock, as this function's caller does.
  std::shared_ptr<mx::array> fresh(new mx::array(std::move(array)), [key = weight.key](mx::array* unused) {
    if (loaded[key].expired()) loaded.erase(key);
    delete unused;
  });
  loaded[weight.key] = fresh;
  return fresh;
}

}  // namespace

mx::array allocated(mx::Shape shape, mx::Dtype dtype) {
  mx::array result(std::move(shape), dtype, nullptr, {});
  result.set_data(mx::allocator::malloc(result.nbytes()));
  result.set_status(mx::array::Status::available);
  return result;
}

mx::array grow(mx::Stream stream, mx::array state, int axis, int size) {
  const int lacking = size - state.shape(axis);
  if (lacking <= 0) return state;
  return mx::pad(state, {axis}, mx::Shape{0}, mx::Shape{lacking}, mx::array(0, state.dtype()), "constant", stream);
}

mx::array copied(const void* data, mx::Shape shape, mx::Dtype dtype) {
  mx::array result = allocated(std::move(shape), dtype);
  if (result.nbytes()) std::memcpy(result.data<uint8_t>(), data, result.nbytes());
  return result;
}

std::vector<std::shared_ptr<mx::array>> load_weights(const Program& program, const et::NamedDataMap* store,
                                                     const std::filesystem::path& sidecar_dir) {
  std::optional<DataFile> sidecar;
  if (!program.sidecar.empty() && !sidecar_dir.empty()) store = sidecar.emplace(sidecar_dir / program.sidecar).store();
  std::vector<std::shared_ptr<mx::array>> arrays;
  for (const Weight& weight : program.weights) {
    arrays.push_back(weight.key.empty() ? std::make_shared<mx::array>(from_payload(weight))
                                        : from_store(weight, store, program.sidecar));
  }
  return arrays;
}

}  // namespace pomona::mlx
