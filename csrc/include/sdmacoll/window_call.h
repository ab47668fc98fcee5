// The window's Python methods, in terms of what users' kernels call.
#pragma once

#include "device.h"

namespace sdmacoll {

enum WindowVerb : u64 {
  kWindowPut,
  kWindowWait,
  kWindowQuiet,
  kWindowPutAndQuiet,
  kWindowOffNodeGet
};

struct WindowCall {
  Window window;
  u64 verb;
  u64 source;  // or the target of a get
  u64 amount;  // bytes to put, or the count to wait for
  u64 offset;
  int peer;
  int signal;  // negative for a put that has none
};

// From a rank on another machine, into the GPU heap. The bytes are there when it returns.
SDMACOLL_FN void get_off_node(const WindowCall& call) {
  const Window& window = call.window;
  if (is_stopped(window.status_)) return;
  const WindowPeer& from = window.peers_[call.peer];
  Condition need;
  for (u64 issued = 0; !try_put_signal(*from.queue, call.source, from.data + call.offset,
                                       call.amount, nullptr, issued, need);) {
    if (!wait_watched(need, kOwnEngine, window.status_)) return;
  }
  window.quiet();
}

SDMACOLL_FN void perform(const WindowCall& call) {
  const Window& window = call.window;
  const void* source = reinterpret_cast<const void*>(call.source);
  if (call.verb == kWindowOffNodeGet) {
    get_off_node(call);
  } else if (call.verb == kWindowWait) {
    window.wait_signal(call.peer, call.amount, call.signal);
  } else if (call.verb != kWindowQuiet && call.signal < 0) {
    window.put(source, call.amount, call.peer, call.offset);
  } else if (call.verb != kWindowQuiet) {
    window.put_signal(source, call.amount, call.peer, call.offset, call.signal);
  }
  if (call.verb == kWindowQuiet || call.verb == kWindowPutAndQuiet) window.quiet();
}

}  // namespace sdmacoll
