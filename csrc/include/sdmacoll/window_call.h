// The window's Python methods, in terms of what users' kernels call.
#pragma once

#include "device.h"

namespace sdmacoll {

enum WindowVerb : u64 { kWindowPut, kWindowWait, kWindowQuiet, kWindowPutAndQuiet };

struct WindowCall {
  Window window;
  u64 verb;
  u64 source;
  u64 amount;  // bytes to put, or the count to wait for
  u64 offset;
  int peer;
  int signal;  // negative for a put that has none
};

SDMACOLL_FN void perform(const WindowCall& call) {
  const Window& window = call.window;
  const void* source = reinterpret_cast<const void*>(call.source);
  if (call.verb == kWindowWait) {
    window.wait_signal(call.peer, call.amount, call.signal);
  } else if (call.verb != kWindowQuiet && call.signal < 0) {
    window.put(source, call.amount, call.peer, call.offset);
  } else if (call.verb != kWindowQuiet) {
    window.put_signal(source, call.amount, call.peer, call.offset, call.signal);
  }
  if (call.verb == kWindowQuiet || call.verb == kWindowPutAndQuiet) window.quiet();
}

}  // namespace sdmacoll
