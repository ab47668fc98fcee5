// How kernels wait under the host's eye, and how they report a failure.
//
// A kernel cannot tell a slow peer from a dead one. So it says whom it is waiting for, and the
// host, which can, ends the wait by setting `abort`.
#pragma once

#include "ring.h"

namespace sdmacoll {

enum Failure : u64 {
  kNoFailure,
  kDisagreement,  // detail: the peer's call
  kNoSuchPeer,
  kNoSuchSignal,  // detail: the signal
  kOutOfRange,    // detail: the offset, the bytes, and the bytes in the peer's window
  kOtherCounts,   // detail: the bytes that we send and expect, and then the peer
};

constexpr u32 kCallWords = 4;  // all but the last must be the same on every rank
constexpr u32 kStallSlots = 8;

// In pinned host memory. Once `abort` or `failure` is set, it stays set.
struct Status {
  u64 abort;    // the host writes
  u64 failure;  // kernels write this and all below; this one after its peer and detail
  u64 peer;
  u64 detail[4];
  // Waits that are going on, by peer, or 0. The host clears each to see whether it comes back.
  u64 stalls[kStallSlots];
  u64 stall_milliseconds;  // the last one's own timeout, or 0
  u64 call[kCallWords];    // the collective that has stalled or failed; only one runs at a time
  u64 call_number;
  u64 yielded;  // 1 + the op from which a collective must be launched again; the host clears it
};

constexpr u32 kPollsBetweenReports = 128;
// From the top, a stall has a name for the wait, 1 + a window's signal, and 2 + the peer.
constexpr u32 kStallPeerBits = 16;
constexpr u32 kStallSignalBits = 17;

SDMACOLL_FN bool is_stopped(const Status* status) {
  return (load_system(&status->abort) | load_system(&status->failure)) != 0;
}

// Call after storing the detail. Returns false, for its caller to return.
SDMACOLL_FN bool fail(Status* status, Failure failure, int peer) {
  store_system(&status->peer, static_cast<u64>(peer));
  release_system();  // the peer and the detail before the failure
  store_system(&status->failure, failure);
  return false;
}

SDMACOLL_FN bool wait_briefly(const Condition& need) {
  for (u32 poll = 0; poll < kPollsBetweenReports; ++poll) {
    if (holds(need)) return true;
    back_off();
  }
  return false;
}

// Returns false if the wait must end. Counters only grow, so each wait has a name of its own.
SDMACOLL_FN bool report_stall(const Condition& need, int peer, Status* status, u64 milliseconds = 0,
                              int signal = -1) {
  if (is_stopped(status)) return false;
  const u64 name = address_of(need.word) * 0x9E3779B97F4A7C15ull + need.value;
  store_system(&status->stall_milliseconds, milliseconds);
  store_system(status->stalls + static_cast<u32>(peer) % kStallSlots,
               (name << kStallSignalBits | static_cast<u64>(signal + 1)) << kStallPeerBits |
                   static_cast<u64>(peer + 2));
  doze();
  return true;
}

// These return false if the wait was ended.

SDMACOLL_FN bool wait_watched(const Condition& need, int peer, Status* status, u64 milliseconds = 0,
                              int signal = -1) {
  while (!wait_briefly(need)) {
    if (!report_stall(need, peer, status, milliseconds, signal)) return false;
  }
  return true;
}

// For another block of the same kernel, which reports whatever it waits for itself.
SDMACOLL_FN bool wait_silently(const Condition& need, const Status* status) {
  for (; !wait_briefly(need); doze()) {
    if (is_stopped(status)) return false;
  }
  return true;
}

SDMACOLL_FN bool put_watched(const Queue& queue, u64 target, u64 source, u64 bytes, u64* counter,
                             Status* status) {
  Condition need;
  for (u64 issued = 0; !try_put_signal(queue, target, source, bytes, counter, issued, need);) {
    if (!wait_watched(need, kOwnEngine, status)) return false;
  }
  return true;
}

SDMACOLL_FN bool ask_for_quiet(const Queue& queue, Status* status) {
  Condition need;
  for (u64 ticket = 0; !try_quiet(queue, ticket, need) && !ticket;) {
    if (!wait_watched(need, kOwnEngine, status)) return false;
  }
  return true;
}

// All that any producer has asked for so far.
SDMACOLL_FN bool await_quiets(const Queue& queue, Status* status) {
  return wait_watched({queue.quiets_done, load_agent(&queue.state->quiets)}, kOwnEngine, status);
}

}  // namespace sdmacoll
