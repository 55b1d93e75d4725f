// ExecuTorch trusts the FlatBuffer at the start of a .ptd, and crashes on a damaged one. So it is checked here first.

#include "core/data_file.h"

#include <executorch/extension/flat_tensor/serialize/flat_tensor_header.h>
#include <executorch/runtime/core/exec_aten/util/scalar_type_util.h>

#include <cstring>

#include "core/error.h"
#include "core/storage/checksums.h"

namespace pomona {
namespace {

using executorch::extension::FileDataLoader;
using executorch::extension::FlatTensorDataMap;
using executorch::extension::FlatTensorHeader;

const et::DataLoader::SegmentInfo kExternal(et::DataLoader::SegmentInfo::Type::External);

// Follows every offset of ExecuTorch's flat_tensor.fbs. A place is a count of bytes from the start of the file.
class Index {
 public:
  Index(Bytes bytes, const std::string& name) : bytes_(bytes), name_(name) {}

  void check(uint64_t data_size) const {
    uint64_t root = follow(0);
    Vector segments = vector(root, 1, 4), entries = vector(root, 2, 4);
    field(root, 0, 4);  // The version.
    for (uint32_t i = 0; i < entries.size; ++i) {
      uint64_t entry = follow(entries.start + 4ull * i);
      Vector key = vector(entry, 0, 1);
      require(read<char>(key.start + key.size) == 0);
      uint32_t number = scalar<uint32_t>(entry, 1);
      require(number < segments.size);
      uint64_t segment = follow(segments.start + 4ull * number);
      uint64_t offset = scalar<uint64_t>(segment, 0), size = scalar<uint64_t>(segment, 1);
      require(offset <= data_size && size <= data_size - offset);
      if (uint64_t layout = field(entry, 2, 4)) check_layout(follow(layout), size);
    }
  }

 private:
  struct Vector {
    uint64_t start;
    uint32_t size;
  };

  void check_layout(uint64_t layout, uint64_t stored_bytes) const {
    auto type = executorch::aten::ScalarType(scalar<int8_t>(layout, 0));
    Vector sizes = vector(layout, 1, 4);
    require(et::isValid(type) && vector(layout, 2, 1).size == sizes.size);
    double bytes = double(et::elementSize(type));
    for (uint32_t i = 0; i < sizes.size; ++i) bytes *= read<uint32_t>(sizes.start + 4ull * i);
    require(bytes <= double(stored_bytes));
  }

  void require(bool holds) const {
    if (!holds) fail("The sidecar \"", name_, "\" is truncated or damaged: its index does not fit the file.");
  }

  template <typename T>
  T read(uint64_t place) const {
    require(place < bytes_.size() && sizeof(T) <= bytes_.size() - place && place % sizeof(T) == 0);
    T value;
    std::memcpy(&value, &bytes_[place], sizeof value);
    return value;
  }

  uint64_t follow(uint64_t place) const { return place + read<uint32_t>(place); }

  // The place of a table's field, or 0 if it was left out.
  uint64_t field(uint64_t table, int number, size_t width) const {
    uint64_t vtable = table - read<int32_t>(table), slot = 4 + 2 * number;
    uint16_t offset = slot < read<uint16_t>(vtable) ? read<uint16_t>(vtable + slot) : 0;
    require(!offset || table + offset + width <= bytes_.size());
    return offset ? table + offset : 0;
  }

  template <typename T>
  T scalar(uint64_t table, int number) const {
    uint64_t place = field(table, number, sizeof(T));
    return place ? read<T>(place) : 0;
  }

  Vector vector(uint64_t table, int number, size_t width) const {
    uint64_t place = field(table, number, 4);
    require(place);
    Vector found{follow(place) + 4, read<uint32_t>(follow(place))};
    require(found.start + found.size * width <= bytes_.size());
    return found;
  }

  Bytes bytes_;
  const std::string& name_;
};

[[noreturn]] void fail_foreign(const std::string& name) {
  fail("The sidecar \"", name, "\" is truncated, or is no .ptd file.");
}

FileDataLoader open_checked(const std::filesystem::path& path) {
  std::string name = path.filename();
  auto loader = FileDataLoader::from(path.c_str());
  if (!loader.ok()) {
    fail("The sidecar \"", name, "\" is not in ", path.parent_path().string(),
         ". Copy it beside the .pte, or pass sidecar_dir=.");
  }
  verify_checksum(path, "The sidecar \"" + name + "\"");
  auto start = loader->load(0, FlatTensorHeader::kNumHeadBytes, kExternal);
  if (!start.ok()) fail_foreign(name);
  auto header = FlatTensorHeader::Parse(start->data(), start->size());
  size_t size = *loader->size();
  if (!header.ok() || header->segment_base_offset > size) fail_foreign(name);
  auto index = loader->load(0, header->flatbuffer_offset + header->flatbuffer_size, kExternal);
  if (!index.ok()) fail_foreign(name);
  Index(bytes_of(*index), name).check(size - header->segment_base_offset);
  return std::move(*loader);
}

}  // namespace

DataFile::DataFile(const std::filesystem::path& path)
    : loader_(open_checked(path)), store_(FlatTensorDataMap::load(&loader_)) {
  if (!store_.ok()) fail_foreign(path.filename());
}

size_t read_pieces(const et::NamedDataMap& store, const std::string& key, size_t size,
                   const std::function<void(Bytes, size_t)>& take) {
  size_t done = 0;
  for (size_t number = 0; done < size; ++number) {
    auto piece = store.get_data(number ? key + "." + std::to_string(number) : key);
    if (!piece.ok()) break;
    if (piece->size() <= size - done) take(bytes_of(*piece), done);
    done += piece->size();
  }
  return done;
}

}  // namespace pomona
