// What the backends have to know of the process that they run in.
#pragma once

#include <unistd.h>

#include <string_view>

#include "core/error.h"

namespace pomona {

// The process in which something was started. A fork inherits its memory and its locks, but none of its threads.
class Birthplace {
 public:
  bool is_inherited() const { return getpid() != process_; }

  void require(std::string_view what) const {
    if (!is_inherited()) return;
    fail("This process was forked from one that had started ", what,
         ", whose threads a fork does not copy. Start it with \"spawn\", or fork before loading any model.");
  }

 private:
  pid_t process_ = getpid();
};

// A long loop calls this now and then, holding no lock. The host program ends the call by throwing from it.
inline void (*check_interruption)() = [] {};

}  // namespace pomona
