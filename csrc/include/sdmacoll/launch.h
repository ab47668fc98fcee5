// The argument of the collective kernel: a call's ops, or as many of them as fit.
#pragma once

#include "channel.h"
#include "reduction.h"

namespace sdmacoll {

constexpr u32 kWaveThreads = 64, kWaves = 8, kBlockThreads = kWaves * kWaveThreads;
constexpr u32 kMostBlocks = 32;    // enough to keep up with the links, and it leaves CUs free
constexpr u32 kMostOps = 124;      // keeps the argument within 4 KiB
constexpr u32 kMostOperands = 64;  // and so the most ranks on a machine
constexpr u64 kNoLanding = ~0ull;

// Ops take effect in order, but for two things that need kJoins to keep it: control ops for
// different peers, and a run of copies.
struct Op {
  enum Kind : u8 {
    // Control. Each is on `channel`.
    kPost,         // our handshake: `source` sends, `target` expects and `bytes` grant
    kTake,         // wait for the peer's, and compare it with the first two
    kClaim,        // wait for room for a piece that goes to `target`, as in a kToPeer
    kPublish,      // announce that piece, of `bytes`
    kPut,          // claim, and send `bytes` from `source` by SDMA
    kAwait,        // wait until `bytes` pieces have come that have no credit yet
    kCredit,       // free that many
    kAwaitLanded,  // wait until SDMA has delivered all our pieces but the last `bytes`
    // Work, which all threads share.
    kCopy,
    kOperand,
    kReduce,  // `bytes` elements of the operands before it
  };
  enum Flags : u8 {
    kJoins = 1,
    kFromPeer = 2,  // `source` counts the incoming pieces before this one that have no credit yet
    kToPeer = 4,    // `target` is an offset from the peer's grant, or kNoLanding
    kFromPartials = 8,
    kToPartials = 16,
  };

  u8 kind, flags;
  u32 channel;  // kChannelKinds * peer + kind
  u64 source, target, bytes;
};

// In GPU memory, and zeros at first.
struct GridState {
  u64 cursor;  // where the current call goes on
  u64 has_failed;
  u64 resume[kWaves];      // after a yield: each wave has done its control ops below this
  u64 tasks[kMostBlocks];  // block 0 writes: see Collective::task
  u64 done[kMostBlocks];   // each other block writes: the last task that it has finished
};

struct LaunchHeader {
  Channel* channels;
  GridState* grid;
  Status* status;
  u64* mark;  // cleared at the end, unless it is null
  u64 call[kCallWords];
  u64 call_number;  // for errors; in a graph, that of the call that was captured
  u64 first;        // the index in the call of ops[0]
  u32 count;
  u32 work_end;  // no op from here on is work
  u32 blocks;
  u32 ranks;
  Reduction reduction;
  bool ends_call;
  bool yields;  // it ends rather than wait long for a peer, and the host launches the rest again
};

struct Launch {
  LaunchHeader header;
  Op ops[kMostOps];
};

static_assert(sizeof(Launch) <= 4096, "");

}  // namespace sdmacoll
