#include "mlx_backend/weights.h"

#include <executorch/extension/data_loader/file_data_loader.h>
#include <executorch/extension/flat_tensor/flat_tensor_data_map.h>
#include <mlx/ops.h>

#include <cstring>

namespace pomona::mlx {
namespace {

using executorch::extension::FileDataLoader;
using executorch::extension::FlatTensorDataMap;

// The .ptd that a program names, opened from the session's folder.
class Sidecar {
 public:
  Sidecar(const std::filesystem::path& folder, const std::string& name)
      : loader_(open(folder, name)), store_(FlatTensorDataMap::load(&loader_)) {
    if (!store_.ok()) fail("The sidecar \"", name, "\" is truncated, or is no .ptd file.");
  }

  const et::NamedDataMap* store() const { return &store_.get(); }

 private:
  static FileDataLoader open(const std::filesystem::path& folder, const std::string& name) {
    auto loader = FileDataLoader::from((folder / name).c_str());
    if (!loader.ok()) {
      fail("The sidecar \"", name, "\" is not in ", folder.string(),
           ". Copy it beside the .pte, or pass sidecar_dir=.");
    }
    check_index(*loader, name);
    return std::move(*loader);
  }

  // ExecuTorch trusts the index at the start of a .ptd, and crashes on a damaged one. So pomona.save ends the
  // file with the index's length and checksum.
  static void check_index(const FileDataLoader& loader, const std::string& name) {
    struct {
      char magic[4];
      uint32_t length, checksum;
    } trailer;
    const et::DataLoader::SegmentInfo kind(et::DataLoader::SegmentInfo::Type::External);
    size_t size = *loader.size();
    if (size < sizeof trailer ||
        loader.load_into(size - sizeof trailer, sizeof trailer, kind, &trailer) != et::Error::Ok ||
        std::string_view(trailer.magic, 4) != "PIDX") {
      return;
    }
    auto index = loader.load(0, trailer.length, kind);
    if (!index.ok() || crc32(bytes_of(*index)) != trailer.checksum) {
      fail("The sidecar \"", name, "\" is damaged or was changed: its index does not match its checksum.");
    }
  }

  FileDataLoader loader_;
  et::Result<FlatTensorDataMap> store_;
};

mx::array from_payload(const Weight& weight) {
  if (weight.data.size() == weight.nbytes) return copied(weight.data.data(), weight.shape, weight.dtype);
  mx::array repeated = mx::broadcast_to(copied(weight.data.data(), {}, weight.dtype), weight.shape, host_stream());
  // An empty cache needs no memory until it is written. A kernel's operand is best laid out once.
  if (weight.state.empty()) repeated = mx::contiguous(repeated, false, host_stream());
  evaluate({repeated});
  return repeated;
}

std::shared_ptr<mx::array> from_store(const Weight& weight, const et::NamedDataMap* store, const std::string& sidecar) {
  // A key is a hash of the type, shape and bytes. The map is never destroyed, because a model may outlive main().
  static auto& loaded = *new std::map<std::string, std::weak_ptr<mx::array>>;
  std::string place = sidecar.empty() ? "The .pte" : "The sidecar \"" + sidecar + "\"";
  if (!store) fail(place, " was not found, or has no weights. Use pomona.load(), or pass data_path=.");
  auto buffer = store->get_data(weight.key);
  if (!buffer.ok()) fail(place, " lacks the weight ", weight.key, ": it is truncated, or belongs to another model.");
  Bytes data = bytes_of(*buffer);
  if (data.size() != weight.nbytes || crc32(data) != weight.checksum) {
    fail(place, " is damaged or was changed: the weight ", weight.key, " does not match its checksum.");
  }
  auto known = loaded[weight.key].lock();
  if (known && known->shape() == weight.shape && known->dtype() == weight.dtype) return known;
  // Whoever drops the last reference holds the backend's lock, as this function's caller does.
  std::shared_ptr<mx::array> fresh(new mx::array(copied(data.data(), weight.shape, weight.dtype)),
                                   [key = weight.key](mx::array* unused) {
                                     if (loaded[key].expired()) loaded.erase(key);
                                     delete unused;
                                   });
  loaded[weight.key] = fresh;
  return fresh;
}

}  // namespace

mx::array copied(const void* data, mx::Shape shape, mx::Dtype dtype) {
  mx::array result(std::move(shape), dtype, nullptr, {});
  result.set_data(mx::allocator::malloc(result.nbytes()));
  if (result.nbytes()) std::memcpy(result.data<uint8_t>(), data, result.nbytes());
  result.set_status(mx::array::Status::available);
  return result;
}

std::vector<std::shared_ptr<mx::array>> load_weights(const Program& program, const et::NamedDataMap* store) {
  std::optional<Sidecar> sidecar;
  if (Session* session = Session::current(); session && !program.sidecar.empty()) {
    store = sidecar.emplace(session->sidecar_dir, program.sidecar).store();
  }
  std::vector<std::shared_ptr<mx::array>> arrays;
  for (const Weight& weight : program.weights) {
    arrays.push_back(weight.key.empty() ? std::make_shared<mx::array>(from_payload(weight))
                                        : from_store(weight, store, program.sidecar));
  }
  return arrays;
}

}  // namespace pomona::mlx
