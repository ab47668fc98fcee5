// Decodes SDMA packets, and refuses whatever the hardware is not known to accept.
#pragma once

#include <stdexcept>

#include "sdmacoll/packets.h"

namespace sdmacoll {

struct Rejected : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Throws Rejected, with a printf-style message.
[[noreturn]] __attribute__((format(printf, 1, 2))) void reject(const char* format, ...);

struct Command {
  Opcode op;
  u32 words;  // length of the packet
  u64 target;
  u64 bytes;  // how much of `target` it touches
  u64 source;
  u64 value;  // addend, fence value, fill pattern or poll reference
  u32 mask;
};

// `published` words lie below the doorbell, and `contiguous` before the end of the ring.
Command decode(const u32* words, u64 published, u64 contiguous);

}  // namespace sdmacoll
