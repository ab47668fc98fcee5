// A window, as users' kernels see it. Pass win.device_handle() for an argument of this type.
//
// The members of Window that are not marked private are all that is public in these headers.
//
// Only one lane of a wave may be in put, put_signal, signal or quiet at a time. Any number may be
// in wait_signal. Data that other threads wrote is sent only after each of them has run
// __threadfence_system() and the sender has synchronised with them.
//
// Each call returns false if the window has failed or is closed, and the kernel should then end.
// The host raises the reason at its next call on the window.
#pragma once

#include "window_peer.h"

namespace sdmacoll {

struct Window {
  // Starts writing to the peer's array, at an offset in bytes. Leave the source until quiet().
  SDMACOLL_FN bool put(const void* source, u64 bytes, int peer, u64 offset) const {
    return fits_(bytes, peer, offset) &&
           peers_[peer].put(OneLane{}, address_of(source), bytes, offset, -1, status_);
  }

  // Puts, and then counts one signal at the peer, after this and all earlier puts to it.
  SDMACOLL_FN bool put_signal(const void* source, u64 bytes, int peer, u64 offset,
                              int signal) const {
    return fits_(bytes, peer, offset) && has_(peer, signal) &&
           peers_[peer].put(OneLane{}, address_of(source), bytes, offset, signal, status_);
  }

  SDMACOLL_FN bool signal(int peer, int signal) const {
    return put_signal(nullptr, 0, peer, 0, signal);
  }

  // Waits until the peer has signalled `count` times in all. The caller then sees its data.
  SDMACOLL_FN bool wait_signal(int peer, u64 count, int signal) const {
    return fits_(0, peer, 0) && has_(peer, signal) &&
           wait_watched({peers_[peer].inbox + signal, count}, peer, status_, milliseconds_, signal);
  }

  // Waits until all of this rank's earlier puts have landed.
  SDMACOLL_FN bool quiet() const {
    if (is_stopped(status_)) return false;
    // All queues are asked before any is awaited, so their round trips overlap.
    for (int peer = 0; peer < size_; ++peer) {
      if (is_first_on_queue_(peer) && !ask_for_quiet(*peers_[peer].queue, status_)) return false;
    }
    for (int peer = 0; peer < size_; ++peer) {
      if (is_first_on_queue_(peer) && !await_quiets(*peers_[peer].queue, status_)) return false;
    }
    return true;
  }

  // Private.
  const WindowPeer* peers_;
  Status* status_;
  u64 milliseconds_;  // the timeout of wait_signal, or 0 for the communicator's
  int size_;
  int signals_;

  SDMACOLL_FN bool fits_(u64 bytes, int peer, u64 offset) const {
    if (is_stopped(status_)) return false;  // and `peers_` may be someone else's memory by now
    if (peer < 0 || peer >= size_) return fail(status_, kNoSuchPeer, peer);
    const u64 room = peers_[peer].bytes;
    if (bytes <= room && offset <= room - bytes) return true;
    store_system(status_->detail, offset);
    store_system(status_->detail + 1, bytes);
    store_system(status_->detail + 2, room);
    return fail(status_, kOutOfRange, peer);
  }

 private:
  SDMACOLL_FN bool has_(int peer, int signal) const {
    if (signal >= 0 && signal < signals_) return true;
    store_system(status_->detail, static_cast<u64>(signal));
    return fail(status_, kNoSuchSignal, peer);
  }

  SDMACOLL_FN bool is_first_on_queue_(int peer) const {
    return peers_[peer].queue && (peer == 0 || peers_[peer].queue != peers_[peer - 1].queue);
  }
};

}  // namespace sdmacoll
