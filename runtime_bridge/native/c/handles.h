// What the sources of the C interface share. It is no part of that interface.
#pragma once

#include <cstring>

#include "core/model.h"

struct PomonaModel {
  std::unique_ptr<pomona::Model> model;
};

namespace pomona {

// Null, or the message of what `work` threw, for the caller to free.
template <typename Work>
char* reporting(Work work, const std::string& prefix = "") try {
  work();
  return nullptr;
} catch (const std::exception& error) {
  return strdup((prefix + error.what()).c_str());
}

}  // namespace pomona
