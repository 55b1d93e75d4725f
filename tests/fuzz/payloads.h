// Gives `work` each payload on standard input (a 32-bit length, then its bytes), and counts the outcomes.
// Anything but success or a pomona::Error ends the process, as does any finding of the sanitizers.
#pragma once

#include <iostream>
#include <vector>

#include "core/envelope.h"
#include "core/error.h"

inline void try_each_payload(void (*work)(pomona::Bytes)) {
  size_t accepted = 0, refused = 0;
  for (uint32_t length; std::cin.read(reinterpret_cast<char*>(&length), sizeof length);) {
    std::vector<uint8_t> payload(length);  // Its own allocation, so that a read past the end is seen.
    std::cin.read(reinterpret_cast<char*>(payload.data()), length);
    try {
      work(payload);
      ++accepted;
    } catch (const pomona::Error&) {
      ++refused;
    }
  }
  std::cout << accepted << " " << refused << std::endl;
}
