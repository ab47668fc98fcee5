// The FIFOs that carry a communicator's collectives between two GPUs.
//
// Piece n goes in slot n % kSlots, once the receiver has given a credit for the piece before it
// there. Counters only grow and live in memory, so a launch can be replayed from a graph.
#pragma once

#include "watch.h"

namespace sdmacoll {

constexpr u32 kSlots = 4;  // two in flight, beside operands that wait in theirs to be reduced

// Each pair of ranks has one of each in each direction. Kernels never write where SDMA does.
enum ChannelKind : u32 { kHandshakes, kByStores, kBySdma, kChannelKinds };

// It says which call its sender is in. Every call takes those of all ranks that it talks to, so
// they need no credits.
struct alignas(64) Handshake {
  u64 grant;  // 0, or where long pieces may land, as the receiver's process addresses it
  u64 call[kCallWords];
  u64 sends;  // in the whole call, to the receiver; where only these two ranks know that
  u64 expects;
};

struct Channel {
  u64 incoming;  // our slots
  u64 outgoing;  // the peer's, or if it is on another machine, our pinned copy of them
  u64 off_node;  // in that case, the peer's as packets name them
  u64 slot_bytes;
  const u64* arrived;  // pieces; the peer writes these two
  const u64* freed;
  u64* peers_arrived;
  u64* peers_freed;
  const u64* landed;   // our SDMA engine writes: pieces that it has delivered
  const Queue* queue;  // to that engine or the network, or null
  u64 sent, consumed;  // the wave that serves this peer writes

  SDMACOLL_FN u64 slot(u64 piece) const { return piece % kSlots * slot_bytes; }
  SDMACOLL_FN u64 next_outgoing() const { return outgoing + slot(load_agent(&sent)); }
  SDMACOLL_FN u64 next_incoming(u64 ahead) const {
    return incoming + slot(load_agent(&consumed) + ahead);
  }
  SDMACOLL_FN Condition has_room() const {
    const u64 next = load_agent(&sent) + 1;
    return {freed, next < kSlots ? 0 : next - kSlots};
  }

  // Announces the piece that stores have put in the next outgoing slot.
  SDMACOLL_FN bool publish(u64 bytes, Status* status) {
    const u64 piece = load_agent(&sent);
    store_agent(&sent, piece + 1);
    if (off_node) {
      return put_watched(*queue, off_node + slot(piece), outgoing + slot(piece), bytes,
                         peers_arrived, status);
    }
    store_system(peers_arrived, piece + 1);
    return true;
  }

  // Sends a piece by SDMA. Its signal and its completion ring the same doorbell.
  SDMACOLL_FN bool put(u64 target, u64 source, u64 bytes, Status* status) {
    const Packet packets[] = {copy_packet(target, source, bytes),
                              add_packet(address_of(peers_arrived), 1),
                              add_packet(address_of(landed), 1)};
    store_agent(&sent, load_agent(&sent) + 1);
    release_system();  // the engine may bypass the caches that hold the source
    for (Condition need; !try_submit(*queue, packets, 3, need);) {
      if (!wait_watched(need, kOwnEngine, status)) return false;
    }
    return true;
  }

  SDMACOLL_FN bool credit(u64 pieces, Status* status) {
    const u64 total = load_agent(&consumed) + pieces;
    store_agent(&consumed, total);
    if (!off_node) store_system(peers_freed, total);
    for (; off_node && pieces; --pieces) {
      if (!put_watched(*queue, 0, 0, 0, peers_freed, status)) return false;
    }
    return true;
  }
};

}  // namespace sdmacoll
