// A .ptd file, opened only once its index is known to be sound.
#pragma once

#include <executorch/extension/data_loader/file_data_loader.h>
#include <executorch/extension/flat_tensor/flat_tensor_data_map.h>

#include <filesystem>
#include <functional>
#include <string>

#include "core/envelope.h"

namespace pomona {

namespace et = executorch::runtime;

inline Bytes bytes_of(const et::FreeableBuffer& buffer) {
  return {static_cast<const uint8_t*>(buffer.data()), buffer.size()};
}

// Long data goes on under "KEY.1", "KEY.2" and so on. `take` gets each piece and its place, and only one is in memory
// at a time. Returns how many bytes were found, which differs from `size` if the file is damaged.
size_t read_pieces(const et::NamedDataMap& store, const std::string& key, size_t size,
                   const std::function<void(Bytes, size_t)>& take);

class DataFile {
 public:
  explicit DataFile(const std::filesystem::path& path);
  DataFile(const DataFile&) = delete;

  const et::NamedDataMap* store() const { return &store_.get(); }

 private:
  executorch::extension::FileDataLoader loader_;
  et::Result<executorch::extension::FlatTensorDataMap> store_;
};

}  // namespace pomona
