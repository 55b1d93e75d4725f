// An app's bookmarks of the models that the system has specialized, and so its share of the system's cache.
#pragma once

#include "core/storage/files.h"
#include "coreai/driver.h"

namespace pomona::coreai {

class Bookmark {
 public:
  // `key` tells the model from the others of `program`.
  Bookmark(const std::string& program, const std::string& key);

  // The model that an earlier run has specialized. Null if there is none, or the system has purged it.
  Handle resume() const;

  // Stores `data`, which names a model of about `model_size` bytes. Once this program's models exceed the cache's
  // size limit, those that were used longest ago are deleted from the system's cache.
  void keep(Bytes data, uint64_t model_size) const;

 private:
  fs::path path_;
};

}  // namespace pomona::coreai
