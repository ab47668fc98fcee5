// One round of a collective on GPU memory: ranks exchange handshakes, and then run a plan.
//
// A handshake is the GPU's form of a header. It says which call its sender is in, and grants the
// peer an address to write to. All that changes from call to call lives in memory, not in the
// arguments, so a launch can be captured in a graph and replayed.
#pragma once

#include "interpreter.h"
#include "watch.h"

namespace sdmacoll {

constexpr u32 kMostSteps =
    64;  // keeps the arguments under 4 KiB; a longer list takes more launches

// In the receiver's memory, and written by one peer. Two take turns: a rank posts for round n + 2
// only after the peer's handshake for n + 1, which shows that the peer is done with n.
struct Handshake {
  u64 round;  // stored last
  u64 grant;  // as the receiver's process addresses it
  u64 call[kCallWords];
  u64 sends;  // in the whole call, to the receiver; where only these two ranks know that
  u64 expects;
};

struct Neighbour {
  const Handshake* incoming;
  Handshake* outgoing;
  u64 round;  // handshakes sent to it
  // 0, or for a rank on another machine, where packets take our handshakes from `outgoing`. The
  // signal kCredit then counts them, in place of their `round`.
  u64 off_node;
};

// A kPost sends our handshake, with the grant in `target_offset`. A kAwait takes the peer's.
// Both have `sends` in `source_offset` and `expects` in `bytes`. A kPut's `source_offset` is an
// address.
struct Exchange {
  Link* links;
  Neighbour* neighbours;
  Status* status;
  u64 call[kCallWords];
  u64 call_number;  // for errors; in a graph, that of the call that was captured
  u64 own_target;   // where a put to this rank itself goes
  int rank;
  u32 count;
  Step steps[kMostSteps];
};

enum Reach { kAllSteps, kBlockedStep, kFailedStep };

SDMACOLL_FN void report_call(const Exchange& exchange) {
  for (u32 i = 0; i < kCallWords; ++i) store_system(exchange.status->call + i, exchange.call[i]);
  store_system(&exchange.status->call_number, exchange.call_number);
  release_system();  // before the stall or failure that it explains
}

// Returns false if a ring has no room for it yet.
SDMACOLL_FN bool try_handshake(const Exchange& exchange, const Step& step, Cursor& cursor) {
  Neighbour& neighbour = exchange.neighbours[step.peer];
  const u64 round = neighbour.round + 1;
  Handshake& handshake = neighbour.outgoing[round % 2];
  store_system(&handshake.grant, step.target_offset);
  for (u32 i = 0; i < kCallWords; ++i) store_system(handshake.call + i, exchange.call[i]);
  store_system(&handshake.sends, step.source_offset);
  store_system(&handshake.expects, step.bytes);
  release_system();  // the contents before the round
  store_system(&handshake.round, round);
  if (neighbour.off_node) {
    const Link& link = exchange.links[step.peer];
    cursor.needed_from = kOwnEngine;
    if (!try_put_signal(*link.queue, neighbour.off_node + round % 2 * sizeof(Handshake),
                        address_of(&handshake), sizeof(Handshake), link.outbox + kCredit,
                        cursor.partial, cursor.need)) {
      return false;
    }
  }
  neighbour.round = round;
  return true;
}

SDMACOLL_FN Reach take_handshake(const Exchange& exchange, const Step& step, Cursor& cursor) {
  const int peer = step.peer;
  const Neighbour& neighbour = exchange.neighbours[peer];
  const Handshake& handshake = neighbour.incoming[neighbour.round % 2];
  cursor.need = {neighbour.off_node ? exchange.links[peer].inbox + kCredit : &handshake.round,
                 neighbour.round};
  cursor.needed_from = peer;
  if (!holds(cursor.need)) return kBlockedStep;
  u64 difference = 0;
  for (u32 i = 0; i + 1 < kCallWords; ++i) {
    difference |= load_system(handshake.call + i) ^ exchange.call[i];
  }
  const u64 counts[kCallWords] = {step.source_offset, step.bytes, load_system(&handshake.sends),
                                  load_system(&handshake.expects)};
  if (difference || counts[0] != counts[3] || counts[1] != counts[2]) {
    report_call(exchange);
    for (u32 i = 0; i < kCallWords; ++i) {
      store_system(exchange.status->detail + i,
                   difference ? load_system(handshake.call + i) : counts[i]);
    }
    fail(exchange.status, difference ? kDisagreement : kOtherCounts, peer);
    return kFailedStep;
  }
  exchange.links[peer].base[kRecv] = load_system(&handshake.grant);
  return kAllSteps;
}

// Runs as far as it can without waiting. The cursor starts as zeros.
SDMACOLL_FN Reach advance(const Exchange& exchange, Cursor& cursor) {
  const Plan plan{const_cast<Step*>(exchange.steps), exchange.count, 1, 1, kWhole, 0, {}, 0};
  exchange.links[exchange.rank].base[kRecv] = exchange.own_target;
  for (; cursor.index != exchange.count; ++cursor.index, cursor.partial = 0) {
    const Step& step = exchange.steps[cursor.index];
    if (step.kind == kPost) {
      if (!try_handshake(exchange, step, cursor)) return kBlockedStep;
    } else if (step.kind == kAwait) {
      const Reach reach = take_handshake(exchange, step, cursor);
      if (reach != kAllSteps) return reach;
    } else if (!try_step(plan, exchange.links, exchange.rank, cursor)) {
      return kBlockedStep;
    }
  }
  return kAllSteps;
}

}  // namespace sdmacoll
