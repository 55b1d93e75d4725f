// A .ptd file, opened only once its index is known to be sound.
#pragma once

#include <executorch/extension/data_loader/file_data_loader.h>
#include <executorch/extension/flat_tensor/flat_tensor_data_map.h>

#include <filesystem>

#include "core/envelope.h"

namespace pomona {

namespace et = executorch::runtime;

inline Bytes bytes_of(const et::FreeableBuffer& buffer) {
  return {static_cast<const uint8_t*>(buffer.data()), buffer.size()};
}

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
