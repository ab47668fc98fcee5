// The producer side of an SDMA ring: put, signal, put_signal, wait_signal and quiet.
//
// Any number of producers may share a queue, but on a GPU only one lane of a wave: the lane whose
// turn it is to commit would wait for the others at the loop's exit.
//
// Each verb has a try_ form that never waits for the engine or a peer. When it cannot go on, it
// says what it needs in a Condition and may be called again, or never. The blocking forms are
// loops over those.
#pragma once

#include "packets.h"

namespace sdmacoll {

// Written by producers only. All but `quiets` are byte positions that start at the first wptr.
struct ProducerState {
  u64 reserved;   // end of the last claim
  u64 committed;  // end of the last published claim; whoever's claim starts here has the turn
  u64 rptr_seen;  // some earlier value of rptr, which is slow to read
  u64 quiets;     // quiet packets published; written only by the producer that has the turn
};

struct Queue {
  u64* ring;             // producers write, the engine reads
  u64 bytes;             // size of the ring: a power of two, 1024 at least
  const u64* rptr;       // the engine writes: bytes fetched, never wrapped
  u64* wptr;             // producers write: bytes published, never wrapped
  u64* doorbell;         // producers write: a copy of wptr, which starts the engine
  u64* quiets_done;      // the engine writes: quiet packets executed
  ProducerState* state;  // producers read and write
};

// Holds once *word >= value.
struct Condition {
  const u64* word;
  u64 value;
};

constexpr int kOwnEngine = -1;  // whom a wait is for, in place of a peer

SDMACOLL_FN u64 address_of(const void* pointer) { return reinterpret_cast<u64>(pointer); }

SDMACOLL_FN bool holds(const Condition& condition) {
  if (load_system(condition.word) < condition.value) return false;
  acquire_system();  // what the signal announces must not be read from stale cache lines
  return true;
}

SDMACOLL_FN void write_slot(const Queue& queue, u64 position, const Packet& packet) {
  u64* slot = queue.ring + (position & (queue.bytes - 1)) / sizeof(u64);
  for (u32 i = 0; i < 4; ++i) {
    store_agent(slot + i, packet.words[2 * i] | u64{packet.words[2 * i + 1]} << 32);
  }
}

// Claims and publishes up to three adjacent slots, or returns false if the ring lacks room.
// A claim is made only once there is room for it, so giving up never leaves a hole in the ring.
SDMACOLL_FN bool try_submit(const Queue& queue, const Packet* packets, u32 count, Condition& need,
                            u64* quiet_ticket = nullptr) {
  ProducerState& state = *queue.state;
  u64 start, end;
  do {
    start = load_agent(&state.reserved);
    end = start + count * sizeof(Packet);
    if (end >= load_agent(&state.rptr_seen) + queue.bytes) {
      const u64 rptr = load_system(queue.rptr);
      if (end >= rptr + queue.bytes) {
        need = {queue.rptr, end - queue.bytes + 1};
        return false;
      }
      store_agent(&state.rptr_seen, rptr);  // a racing, older value only costs another read
    }
  } while (!compare_swap_agent(&state.reserved, start, end));

  write_slot(queue, start, packets[0]);
  if (count > 1) write_slot(queue, start + sizeof(Packet), packets[1]);
  if (count > 2) write_slot(queue, start + 2 * sizeof(Packet), packets[2]);

  // Producers ahead of us wait for nothing but each other, so this ends.
  while (load_agent(&state.committed) != start) back_off();
  if (quiet_ticket) {
    *quiet_ticket = load_agent(&state.quiets) + 1;
    store_agent(&state.quiets, *quiet_ticket);
  }
  drain();  // the packets before wptr: a driver that reloads the queue fetches up to wptr
  store_agent(queue.wptr, end);
  drain();  // wptr before the doorbell
  store_system(queue.doorbell, end);
  drain();  // our doorbell before the next producer's, so that it never goes backwards
  store_agent(&state.committed, end);
  return true;
}

SDMACOLL_FN bool try_signal(const Queue& queue, u64* counter, Condition& need) {
  const Packet packet = add_packet(address_of(counter), 1);
  return try_submit(queue, &packet, 1, need);
}

// Copies `bytes`, then adds 1 to `counter` unless it is null. `issued` starts at 0, and keeps the
// progress of a transfer that needs more packets than the ring has room for.
SDMACOLL_FN bool try_put_signal(const Queue& queue, u64 target, u64 source, u64 bytes, u64* counter,
                                u64& issued, Condition& need) {
  if (bytes == 0) return !counter || try_signal(queue, counter, need);
  release_system();  // the engine may bypass the caches that hold the source
  while (issued < bytes) {
    const bool last = bytes - issued <= kMaxCopyBytes;
    const u64 length = last ? bytes - issued : kMaxCopyBytes;
    const Packet packets[2] = {copy_packet(target + issued, source + issued, length),
                               add_packet(address_of(counter), 1)};
    if (!try_submit(queue, packets, last && counter ? 2 : 1, need)) return false;
    issued += length;
  }
  return true;
}

// True once everything that was published before the first try has landed. `ticket` starts at 0.
// It takes a packet of its own, because rptr says what was fetched, not what was delivered.
SDMACOLL_FN bool try_quiet(const Queue& queue, u64& ticket, Condition& need) {
  if (ticket == 0) {
    const Packet packet = add_packet(address_of(queue.quiets_done), 1);
    if (!try_submit(queue, &packet, 1, need, &ticket)) return false;
  }
  need = {queue.quiets_done, ticket};
  return holds(need);
}

// Bounds every blocking verb. They return false when it runs out.
struct Patience {
  const u64* abort;  // the host writes: nonzero ends the wait
  u64 polls;         // the most polls that one wait may make
};

SDMACOLL_FN bool wait_until(const Condition& condition, const Patience& patience) {
  for (u64 poll = 0; !holds(condition); ++poll) {
    if (poll >= patience.polls || load_system(patience.abort) != 0) return false;
    back_off();
  }
  return true;
}

// The data lands before the counter moves.
SDMACOLL_FN bool put_signal(const Queue& queue, u64 target, u64 source, u64 bytes, u64* counter,
                            const Patience& patience) {
  Condition need;
  for (u64 issued = 0; !try_put_signal(queue, target, source, bytes, counter, issued, need);) {
    if (!wait_until(need, patience)) return false;
  }
  return true;
}

// Puts are unordered among themselves, and the source is in use, until a signal or a quiet.
SDMACOLL_FN bool put(const Queue& queue, u64 target, u64 source, u64 bytes,
                     const Patience& patience) {
  return put_signal(queue, target, source, bytes, nullptr, patience);
}

// The counter moves after this queue's earlier puts have landed.
SDMACOLL_FN bool signal(const Queue& queue, u64* counter, const Patience& patience) {
  return put_signal(queue, 0, 0, 0, counter, patience);
}

SDMACOLL_FN bool wait_signal(const u64* counter, u64 count, const Patience& patience) {
  return wait_until({counter, count}, patience);
}

SDMACOLL_FN bool quiet(const Queue& queue, const Patience& patience) {
  Condition need;
  for (u64 ticket = 0; !try_quiet(queue, ticket, need);) {
    if (!wait_until(need, patience)) return false;
  }
  return true;
}

}  // namespace sdmacoll
