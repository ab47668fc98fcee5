// The three ways to one rank's part of a window: an SDMA queue, stores, and the network.
#pragma once

#include "local_copy.h"
#include "watch.h"

namespace sdmacoll {

constexpr u64 kBounceBytes = 1 << 20;

// The threads that make a call. `agree` is a barrier that gives all of them the first one's answer.
struct OneLane {
  SDMACOLL_FN Share share() const { return {0, 1}; }
  SDMACOLL_FN bool agree(bool answer) const { return answer; }
};

struct WindowPeer {
  u64 data;
  u64 bytes;
  const u64* inbox;    // counters in our memory that only that rank writes
  u64* outbox;         // counters in its memory that only we write
  const Queue* queue;  // or null, for stores
  u64 bounce;          // for a rank on another machine: pinned memory, which the network can reach
  u64* bounce_lock;

  template <class Threads>
  SDMACOLL_FN bool put(Threads threads, u64 source, u64 length, u64 offset, int signal,
                       Status* status) const {
    const bool leads = threads.share().index == 0;
    u64* const counter = signal < 0 ? nullptr : outbox + signal;
    if (!queue) {
      copy_share(data + offset, source, length, threads.share());
      release_system();  // the data before this signal, and any later one
      if (threads.agree(true) && leads && counter) add_system(counter, 1);
      return true;
    }
    if (bounce && !cross_network(threads, true, source, length, offset, status)) return false;
    return threads.agree(
        leads && put_watched(*queue, data + offset, source, bounce ? 0 : length, counter, status));
  }

  // The bytes have arrived when it returns.
  template <class Threads>
  SDMACOLL_FN bool cross_network(Threads threads, bool is_put, u64 local, u64 length, u64 offset,
                                 Status* status) const {
    const bool leads = threads.share().index == 0;
    for (u64 done = 0; done < length; done += kBounceBytes) {
      const u64 piece = length - done < kBounceBytes ? length - done : kBounceBytes;
      const u64 remote = data + offset + done;
      if (!threads.agree(leads && lock_bounce(status))) return false;
      if (is_put) copy_share(bounce, local + done, piece, threads.share());
      release_system();  // every thread's stores before the packet
      threads.agree(true);
      if (!threads.agree(leads &&
                         put_watched(*queue, is_put ? remote : bounce, is_put ? bounce : remote,
                                     piece, nullptr, status) &&
                         ask_for_quiet(*queue, status) && await_quiets(*queue, status))) {
        return false;
      }
      if (!is_put) copy_share(local + done, bounce, piece, threads.share());
      release_system();  // the loads before the unlock
      if (threads.agree(true) && leads) store_agent(bounce_lock, 0);
    }
    return true;
  }

 private:
  SDMACOLL_FN bool lock_bounce(const Status* status) const {
    while (!compare_swap_agent(bounce_lock, 0, 1)) {
      if (is_stopped(status)) return false;
      back_off();
    }
    return true;
  }
};

}  // namespace sdmacoll
