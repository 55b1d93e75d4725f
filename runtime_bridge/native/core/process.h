// What the backends have to know of the process that they run in.
#pragma once

#include <pthread.h>

#include <atomic>
#include <string_view>

#include "core/error.h"

namespace pomona {

// The process in which something was started. A fork inherits its memory and its locks, but none of its threads.
class ForkGuard {
 public:
  bool is_inherited() const { return forks() != forks_; }

  void require(std::string_view what) const {
    if (!is_inherited()) return;
    fail("This process was forked from one that had started ", what,
         ", whose threads a fork does not copy. Start it with \"spawn\", or fork before loading any model.");
  }

 private:
  // How many forks have led to this process. Unlike getpid(), reading it is no system call.
  static unsigned forks() {
    static std::atomic<unsigned> count = 0;
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++count; });
    return count;
  }

  unsigned forks_ = forks();
};

// A long loop calls this now and then, holding no lock. The host program ends the call by throwing from it.
inline void (*check_interruption)() = [] {};

}  // namespace pomona
