// The window's Python methods, in terms of what users' kernels call. One block makes a call.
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
  u64 amount;  // bytes to move, or the count to wait for
  u64 offset;
  u64 threads;
  int peer;
  int signal;  // negative for a put that has none
};

struct WholeBlock {
  u64 threads;

  SDMACOLL_FN Share share() const { return {thread_index(), threads}; }
  SDMACOLL_FN bool agree(bool answer) const {
    SDMACOLL_SHARED bool firsts;
    sync_block();
    if (thread_index() == 0) firsts = answer;
    sync_block();
    return firsts;
  }
};

SDMACOLL_FN void perform(const WindowCall& call) {
  const Window& window = call.window;
  const WholeBlock block{call.threads};
  const bool leads = thread_index() == 0;
  if (call.verb == kWindowWait) {
    window.wait_signal(call.peer, call.amount, call.signal);
  } else if (call.verb != kWindowQuiet) {
    if (!block.agree(leads && window.fits_(call.amount, call.peer, call.offset))) return;
    const WindowPeer& peer = window.peers_[call.peer];
    if (call.verb == kWindowOffNodeGet) {
      peer.cross_network(block, false, call.source, call.amount, call.offset, window.status_);
    } else {
      peer.put(block, call.source, call.amount, call.offset, call.signal, window.status_);
    }
  }
  if (leads && (call.verb == kWindowQuiet || call.verb == kWindowPutAndQuiet)) window.quiet();
}

}  // namespace sdmacoll
