// Feeds damaged packets to the decoder and the software engine. Arguments: a seed, and the rounds.
#include <algorithm>
#include <cstring>
#include <random>
#include <vector>

#include "check.h"
#include "software_engine.h"

using namespace sdmacoll;

namespace {

constexpr u64 kRingBytes = 1024, kArenaBytes = 1024, kGuardBytes = 256;
constexpr u8 kUntouched = 0x5A;

std::mt19937_64 random_bits;
u64 accepted[kOpTimestamp + 1], refused, rings_run, rings_stopped;

u64 below(u64 bound) { return random_bits() % bound; }

u64 near_an_edge() {
  const u64 edges[] = {0, kMaxCopyBytes, 1ull << 31, 1ull << 32, 1ull << 63};
  return edges[below(5)] + below(65) - 32;
}

// A packet that may or may not be legal, about the `span` bytes from `base`.
Packet any_packet(u64 base, u64 span, u64 most_bytes) {
  const u64 target = (base + below(span)) & (below(16) ? ~31ull : ~0ull);
  const u64 bytes = 1 + below(most_bytes);
  const Packet packets[] = {copy_packet(target, base + below(span), bytes),
                            add_packet(target, random_bits()),
                            fence_packet(target, low_word(random_bits())),
                            poll_packet(target, below(2), low_word(random_bits())),
                            timestamp_packet(target),
                            fill_packet(target, low_word(random_bits()), (bytes + 3) & ~3ull),
                            nop_packet(1 + below(8))};
  return packets[below(7)];
}

void damage(Packet& packet) {
  u32& word = packet.words[below(8)];
  const u32 choices[] = {word ^ 1u << below(32), low_word(near_an_edge()), low_word(random_bits())};
  word = choices[below(3)];
}

// What the encoders make of a command. The decoder must accept nothing else.
Packet encoded(const Command& c) {
  switch (c.op) {
    case kOpCopy:
      return copy_packet(c.target, c.source, c.bytes);
    case kOpAtomic:
      return add_packet(c.target, c.value);
    case kOpFence:
      return fence_packet(c.target, c.value);
    case kOpPoll:
      return poll_packet(c.target, c.value, c.mask);
    case kOpTimestamp:
      return timestamp_packet(c.target);
    case kOpFill:
      return fill_packet(c.target, c.value, c.bytes);
    default:
      return nop_packet(c.words);
  }
}

void decode_one() {
  Packet packet = any_packet(near_an_edge() - 64, 128, below(2) ? 128 : kMaxCopyBytes + 64);
  for (u64 blows = below(3); blows--;) damage(packet);
  const u64 published = below(4) ? 8 : 1 + below(8), contiguous = below(4) ? 8 : 1 + below(8);
  // On the heap and no longer than it must be, so that AddressSanitizer sees a read past either.
  const std::vector<u32> words(packet.words, packet.words + std::min(published, contiguous));
  Command c;
  try {
    c = decode(words.data(), published, contiguous);
  } catch (const Rejected& error) {
    CHECK(std::strlen(error.what()) > 10);
    ++refused;
    return;
  }
  ++accepted[c.op];
  CHECK(c.words >= 1 && c.words <= words.size());
  CHECK(std::equal(words.begin(), words.begin() + c.words, encoded(c).words));
  if (c.op == kOpNop) return;
  CHECK(c.bytes >= 1 && c.bytes <= kMaxCopyBytes);
  const __uint128_t bytes = c.bytes, top = __uint128_t{1} << 64;
  CHECK(c.target + bytes <= top && c.source + bytes <= top);
  if (c.op == kOpCopy) {
    CHECK(c.source + bytes <= c.target || c.target + bytes <= c.source);
  } else {
    CHECK(c.bytes % 4 == 0 && c.target % (c.op == kOpFill ? 4 : c.bytes) == 0);
  }
}

// Whatever a ring holds, the engine stops or finishes, and writes only to registered memory.
void run_one_ring() {
  alignas(32) static u8 memory[kGuardBytes + kArenaBytes + kGuardBytes];
  std::memset(memory, kUntouched, sizeof memory);
  const u64 arena = address_of(memory + kGuardBytes);
  SoftwareEngine engine;
  engine.register_memory(memory, arena, kArenaBytes, nullptr);
  u64 end = (1ull << 32) - sizeof(Packet) * below(32);
  const Queue& queue = *engine.create_queue(kRingBytes, end);
  for (u64 count = 1 + below(12); count--; end += sizeof(Packet)) {
    Packet packet = any_packet(arena - 16, kArenaBytes + 32, 96);
    if (below(12) == 0) damage(packet);
    write_slot(queue, end, packet);
  }
  *queue.wptr = below(16) ? end : ~0ull;
  *queue.doorbell = below(16) ? end : end + near_an_edge();
  engine.settle();
  ++(engine.fault() ? rings_stopped : rings_run);
  for (const u8* guard : {memory, memory + kGuardBytes + kArenaBytes}) {
    CHECK(std::count(guard, guard + kGuardBytes, kUntouched) == kGuardBytes);
  }
}

}  // namespace

int main(int, char** arguments) {
  random_bits.seed(std::strtoull(arguments[1], nullptr, 10));
  for (u64 rounds = std::strtoull(arguments[2], nullptr, 10); rounds--;) {
    for (int i = 0; i < 8; ++i) decode_one();
    run_one_ring();
  }
  u64 total = 0;
  for (Opcode op : {kOpNop, kOpCopy, kOpFence, kOpPoll, kOpAtomic, kOpFill, kOpTimestamp}) {
    CHECK(accepted[op]);
    total += accepted[op];
  }
  CHECK(refused && rings_run && rings_stopped);
  std::printf("packets: %llu accepted, %llu refused; rings: %llu run, %llu stopped\ndone\n", total,
              refused, rings_run, rings_stopped);
}
