// SDMA packet encoders. One encoding serves gfx90a, gfx942 and gfx950.
#pragma once

#include "platform.h"

namespace sdmacoll {

enum Opcode : u32 {
  kOpNop = 0,
  kOpCopy = 1,
  kOpFence = 5,
  kOpPoll = 8,
  kOpAtomic = 10,
  kOpFill = 11,
  kOpTimestamp = 13,
};

// The count field is 22 bits wide in the narrowest account of it, and an overflow copies too
// little.
constexpr u64 kMaxCopyBytes = 1ull << 22;

constexpr u32 kAtomicAdd64Header = kOpAtomic | 47u << 25;
constexpr u32 kFillWordsHeader = kOpFill | 2u << 30;
constexpr u32 kTimestampHeader = kOpTimestamp | 2u << 8;
constexpr u32 kPollAtLeastHeader = kOpPoll | 5u << 28 | 1u << 31;  // compare with >=, in memory
constexpr u32 kPollForEver = 4u | 0xFFFu << 16;                    // interval 4, no retry limit

// One ring slot: a packet, then zeros, each of which is a one-word NOP.
struct Packet {
  u32 words[8];
};

SDMACOLL_FN u32 low_word(u64 value) { return static_cast<u32>(value); }
SDMACOLL_FN u32 high_word(u64 value) { return static_cast<u32>(value >> 32); }

// `bytes` is 1 to kMaxCopyBytes: an empty copy cannot be encoded.
SDMACOLL_FN Packet copy_packet(u64 target, u64 source, u64 bytes) {
  return {{kOpCopy, low_word(bytes - 1), 0, low_word(source), high_word(source), low_word(target),
           high_word(target)}};
}

// Adds to an aligned 64-bit word once the queue's earlier copies have landed.
SDMACOLL_FN Packet add_packet(u64 target, u64 addend) {
  return {{kAtomicAdd64Header, low_word(target), high_word(target), low_word(addend),
           high_word(addend)}};
}

// Stores an aligned 32-bit word once the queue's earlier copies have landed.
SDMACOLL_FN Packet fence_packet(u64 target, u32 value) {
  return {{kOpFence, low_word(target), high_word(target), value}};
}

// Stalls the queue until (32-bit word & mask) >= reference.
SDMACOLL_FN Packet poll_packet(u64 word, u32 reference, u32 mask) {
  return {{kPollAtLeastHeader, low_word(word), high_word(word), reference, mask, kPollForEver}};
}

// Stores the engine's 64-bit clock at a 32-byte aligned address.
SDMACOLL_FN Packet timestamp_packet(u64 target) {
  return {{kTimestampHeader, low_word(target), high_word(target)}};
}

// `target` and `bytes` are multiples of 4.
SDMACOLL_FN Packet fill_packet(u64 target, u32 pattern, u64 bytes) {
  return {{kFillWordsHeader, low_word(target), high_word(target), pattern, low_word(bytes - 1)}};
}

// A NOP that covers `words` words, its header included.
SDMACOLL_FN Packet nop_packet(u32 words) { return {{kOpNop | (words - 1) << 16}}; }

}  // namespace sdmacoll
