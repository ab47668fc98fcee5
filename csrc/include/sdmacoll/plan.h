// A plan: the plain data that planners produce and every transport runs.
//
// A plan is a list of steps that is run `rounds` times. A step's bytes are cut into pieces of
// `chunk`, and it handles piece p in round first + p. So a pipeline needs no more steps than a
// single copy does, whatever the message size. Steps name regions and offsets, never addresses;
// links bind them to memory for one call.
#pragma once

#include "reduction.h"
#include "ring.h"

namespace sdmacoll {

enum StepKind : u8 {
  kPut,     // copy from our `source` to the peer's `target`, then raise `signal`; may be to self
  kGet,     // copy from the peer's `source` to our `target`, then raise `signal`
  kSignal,  // raise the peer's counter `signal`, after our earlier copies with that peer
  kWait,    // wait for the peer's next `signal`
  kQuiet,   // wait until our earlier steps with the peer have taken effect
  kPost,    // publish this call's header, with `bytes` of the send buffer inline
  kAwait,   // wait for the peer's header and check its fingerprint
  // A reduction is a run of kReduce steps and then of kStore steps. The CPU makes it in one pass.
  kReduce,  // take the peer's `source` as the next operand
  kStore,   // write the result to the peer's `target`
  // A barrier of all ranks. Steps between the two run only on the rank that arrives last. A
  // transport stops at each, and leaves it to the executor.
  kArrive,
  kDepart,
};

enum Region : u8 { kSend, kRecv, kStage, kWindow, kRegions };

// The counters of a collective. Windows number their own.
enum Signal : int { kNoSignal = -1, kData, kCredit, kSignals };

constexpr u64 kWhole = ~0ull;  // the chunk of a plan that is not pipelined

struct Step {
  u8 kind;
  u8 source;
  u8 target;
  int peer;
  int signal;
  u32 first;
  u32 pieces;
  u64 source_offset;
  u64 target_offset;
  u64 bytes;
};

// How a CPU writes what a peer will read.
enum Stores : u8 { kBySize, kCached, kStreamed };

struct Plan {
  Step* steps;
  u32 count;
  u32 rounds;
  u32 depth;  // piece p is staged in slot p % depth
  u64 chunk;
  u64 footprint;  // bytes that the whole call delivers to one rank
  Reduction reduction;
  u8 stores;
};

// What this rank knows of one rank, itself included.
struct Link {
  u64 base[kRegions];     // where that rank's regions are
  u32 unmapped;           // bit r: base[r] is an address in that rank's process, not in ours
  const u64* inbox;       // counters in our memory that only that rank writes
  u64* outbox;            // counters in its memory that only we write
  u64 awaited[kSignals];  // how many of its signals our plans have consumed, ever
  const Queue* queue;     // the ring that leads to it, on transports that have rings
};

// How far a plan has run. It starts as zeros.
struct Cursor {
  u32 round;
  u32 index;
  u64 partial;  // progress inside the step
  // Set when the plan is blocked:
  Condition need;
  int needed_from;  // the rank that will satisfy `need`, or kOwnEngine
};

struct Transfer {
  u64 source;
  u64 target;
  u64 bytes;
};

SDMACOLL_FN bool runs_in(const Step& step, u32 round) { return round - step.first < step.pieces; }

// Where a step's piece for `round` is, in one of a link's regions.
SDMACOLL_FN u64 piece_of(const Plan& plan, const Step& step, u32 round, const Link& link, u8 region,
                         u64 offset) {
  const u32 piece = round - step.first;
  const u64 slot = region == kStage && piece != 0 ? piece % plan.depth : piece;
  return link.base[region] + offset + slot * plan.chunk;
}

SDMACOLL_FN u64 piece_bytes(const Plan& plan, const Step& step, u32 round) {
  const u64 left = step.bytes - (round - step.first) * plan.chunk;
  return left < plan.chunk ? left : plan.chunk;
}

// The addresses and length of a kPut or kGet in `round`.
SDMACOLL_FN Transfer transfer_of(const Plan& plan, const Step& step, u32 round, const Link* links,
                                 int rank) {
  const Link& from = links[step.kind == kPut ? rank : step.peer];
  const Link& to = links[step.kind == kPut ? step.peer : rank];
  return {piece_of(plan, step, round, from, step.source, step.source_offset),
          piece_of(plan, step, round, to, step.target, step.target_offset),
          piece_bytes(plan, step, round)};
}

// Runs a kWait if its signal has come. Otherwise the cursor says what it needs.
SDMACOLL_FN bool try_wait(const Step& step, Link& link, Cursor& cursor) {
  cursor.need = {link.inbox + step.signal, link.awaited[step.signal] + 1};
  cursor.needed_from = step.peer;
  if (!holds(cursor.need)) return false;
  ++link.awaited[step.signal];
  return true;
}

}  // namespace sdmacoll
