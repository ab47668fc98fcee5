// Cases for the ring producer and the software engine. The argument names the one to run.
#include <cstdio>
#include <cstring>
#include <functional>
#include <map>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "check.h"
#include "sdmacoll/collective.h"
#include "software_engine.h"

using namespace sdmacoll;

namespace {

constexpr u64 kRingBytes = 1024;
constexpr u64 kStart = (1ull << 32) - 256;
const u64 never_aborted = 0;
const Patience kPatient{&never_aborted, ~0ull};
const Patience kHasty{&never_aborted, 100};

struct Rig {
  std::vector<u32> source, target;
  alignas(32) u64 counters[8] = {};
  SoftwareEngine engine;
  const Queue& queue = *engine.create_queue(kRingBytes, kStart);

  explicit Rig(u32 words = 1024) : source(words), target(words) {
    for (u32 i = 0; i < words; ++i) source[i] = i * 2654435761u + 1;
    engine.register_memory(this, from(0), 4ull * words, nullptr);
    engine.register_memory(this, to(0), 4ull * words, nullptr);
    engine.register_memory(this, address_of(counters), sizeof counters, nullptr);
  }
  u64 from(u64 word) { return address_of(&source[word]); }
  u64 to(u64 word) { return address_of(&target[word]); }

  // Publishes words as they are, bypassing the producer.
  void raw(const u32* words, u64 count) {
    u64 end = *queue.wptr;
    for (u64 i = 0; i < count; ++i, end += 4) {
      std::memcpy(reinterpret_cast<char*>(queue.ring) + end % kRingBytes, words + i, 4);
    }
    *queue.doorbell = *queue.wptr = end;
  }
  void raw(const Packet& packet) { raw(packet.words, 8); }
};

// Runs the engine, and stands in for the doorbell's wake-up, while `body` runs.
void with_engine(Rig& rig, const std::function<void()>& body) {
  std::atomic<bool> done{false};
  rig.engine.start();
  std::thread waker([&] {
    for (; !done; std::this_thread::sleep_for(std::chrono::microseconds(100))) rig.engine.wake();
  });
  body();
  done = true;
  waker.join();
  CHECK(!rig.engine.fault());
}

void print_packets() {
  const u64 s = 0x00007F1234560000, d = 0x00007E00ABCD1000, g = 0x00007F00DEADBEE0;
  for (const Packet& packet :
       {copy_packet(d, s, 4096), copy_packet(d + 3, s + 1, 1), copy_packet(d, s, 4 << 20),
        add_packet(g, 1), add_packet(g, 0x100000002), fence_packet(g, 0xCAFEF00D),
        poll_packet(g, 7, 0xFFFFFFFF), timestamp_packet(g), fill_packet(d, 0xA5A5A5A5, 256),
        nop_packet(4)}) {
    for (u32 word : packet.words) std::printf("%08X ", word);
    std::puts("");
  }
}

void wrap_around() {
  Rig rig;
  with_engine(rig, [&] {
    for (u32 round = 1; round <= 3000; ++round) {
      const u32 words = 1 + round * 7 % 1024;
      for (u32 i = 0; i < words; ++i) rig.source[i] = round << 12 | i;
      // An odd number of slots, so that a copy and its signal sometimes straddle the end.
      CHECK(signal(rig.queue, &rig.counters[1], kPatient));
      CHECK(put_signal(rig.queue, rig.to(0), rig.from(0), 4 * words, rig.counters, kPatient));
      CHECK(wait_signal(rig.counters, round, kPatient));
      CHECK(std::memcmp(rig.target.data(), rig.source.data(), 4 * words) == 0);
    }
  });
  CHECK(*rig.queue.wptr == kStart + 3000 * 3 * sizeof(Packet));
}

void full_ring() {
  Rig rig;
  u32 accepted = 0;
  while (put(rig.queue, rig.to(accepted), rig.from(accepted), 4, kHasty)) ++accepted;
  CHECK(accepted == kRingBytes / sizeof(Packet) - 1);
  CHECK(!quiet(rig.queue, kHasty));
  CHECK(rig.target[0] == 0);
  // The attempts that gave up left no hole behind.
  with_engine(rig, [&] {
    for (u32 i = accepted; i < 1024; ++i)
      CHECK(put(rig.queue, rig.to(i), rig.from(i), 4, kPatient));
    CHECK(quiet(rig.queue, kPatient));
    CHECK(rig.target == rig.source);
  });
}

void transfer_longer_than_the_ring() {
  const u32 words = 33 * kMaxCopyBytes / 4 + 1;
  Rig rig(words);
  u64 issued = 0;
  Condition need;
  const auto attempt = [&] {
    return try_put_signal(rig.queue, rig.to(0), rig.from(0), 4ull * words, rig.counters, issued,
                          need);
  };
  CHECK(!attempt() && !holds(need));
  rig.engine.settle();
  CHECK(holds(need) && rig.counters[0] == 0);
  CHECK(attempt());
  rig.engine.settle();
  CHECK(rig.counters[0] == 1 && rig.engine.executed(kOpCopy) == 34 && rig.target == rig.source);
}

void concurrent_producers() {
  constexpr u32 kProducers = 4, kRounds = 1500, kWords = 256;
  Rig rig(kProducers * kWords);
  const auto produce = [&](u32 id) {
    const u32 first = id * kWords;
    for (u32 round = 1; round <= kRounds; ++round) {
      for (u32 i = 0; i < kWords; ++i) rig.source[first + i] = round << 16 | (first + i);
      for (u32 at = first; at < first + kWords; at += 32) {
        CHECK(put(rig.queue, rig.to(at), rig.from(at), 4 * 32, kPatient));
      }
      if (round % 2) {
        CHECK(quiet(rig.queue, kPatient));
      } else {
        CHECK(signal(rig.queue, &rig.counters[id], kPatient));
        CHECK(wait_signal(&rig.counters[id], round / 2, kPatient));
      }
      CHECK(std::memcmp(&rig.target[first], &rig.source[first], 4 * kWords) == 0);
    }
  };
  with_engine(rig, [&] {
    std::vector<std::thread> producers;
    for (u32 id = 0; id < kProducers; ++id) producers.emplace_back(produce, id);
    for (std::thread& producer : producers) producer.join();
  });
  CHECK(rig.engine.executed(kOpCopy) == kProducers * kRounds * 8);
}

void copies_are_unordered_until_a_barrier() {
  Rig rig;
  u32 first_won = 0;
  for (int round = 0; round < 64; ++round) {
    for (u32 i : {0, 1}) CHECK(put(rig.queue, rig.to(0), rig.from(i), 4, kHasty));
    rig.engine.settle();
    first_won += rig.target[0] == rig.source[0];
    CHECK(put_signal(rig.queue, rig.to(1), rig.from(0), 4, rig.counters, kHasty));
    CHECK(put(rig.queue, rig.to(1), rig.from(1), 4, kHasty));
    rig.engine.settle();
    CHECK(rig.target[1] == rig.source[1]);
  }
  CHECK(first_won > 0 && first_won < 64);
}

void optional_packets() {
  Rig rig;
  rig.raw(nop_packet(4));
  rig.raw(fill_packet(rig.to(1), 0xA5A5A5A5, 8));
  rig.raw(poll_packet(address_of(&rig.counters[1]), 7, 0xFF));
  rig.raw(fence_packet(rig.to(4), 0xCAFEF00D));
  rig.raw(timestamp_packet(address_of(&rig.counters[4])));
  rig.counters[1] = 0x106;
  rig.engine.settle();
  CHECK(!rig.target[0] && rig.target[2] == 0xA5A5A5A5 && !rig.target[3] && !rig.target[4]);
  rig.counters[1] = 7;
  rig.engine.settle();
  CHECK(rig.target[4] == 0xCAFEF00D && !rig.target[5] && rig.counters[4] && !rig.engine.fault());
}

// The collective kernel's control ops, for a rank that is its own peer: it puts to the address that
// it granted.
void collective_kernel() {
  Rig rig;
  Handshake handshakes[kSlots] = {};
  Channel channels[kChannelKinds] = {};
  Channel &hello = channels[kHandshakes], &data = channels[kBySdma];
  hello.incoming = hello.outgoing = address_of(handshakes), hello.slot_bytes = sizeof(Handshake);
  hello.arrived = hello.peers_arrived = rig.counters;
  data.arrived = data.peers_arrived = rig.counters + 1;
  data.freed = data.peers_freed = rig.counters + 2;
  data.landed = rig.counters + 3, data.queue = &rig.queue;
  Status status{};
  GridState grid{};
  LaunchHeader launch{};
  launch.channels = channels, launch.grid = &grid, launch.status = &status;
  launch.blocks = launch.ranks = launch.call_number = launch.ends_call = true;
  const auto run = [&](std::vector<Op> ops) {
    BlockState block{};
    std::copy(ops.begin(), ops.end(), block.ops);
    launch.count = ops.size();
    Collective{launch, block}.run();
  };
  const Op post{Op::kPost, 0, kHandshakes, 0, 0, rig.to(0)};
  const Op take{Op::kTake, 0, kHandshakes, 0, 0, 0};
  with_engine(rig, [&] {
    for (u32 replay = 1; replay <= 2 * kSlots; ++replay) {
      rig.source[1023] = replay;
      run({post,
           take,
           {Op::kPut, Op::kToPeer, kBySdma, rig.from(0), 0, 4096},
           {Op::kAwait, 0, kBySdma, 0, 0, 1},
           {Op::kCredit, 0, kBySdma, 0, 0, 1},
           {Op::kAwaitLanded, 0, kBySdma, 0, 0, 0}});
      CHECK(!status.failure && rig.target == rig.source && data.consumed == replay);
    }
    status.stalls[0] = 0;
    std::thread host([&] {
      while (load_system(status.stalls) % (1 << kStallPeerBits) != 2) back_off();
      store_system(&status.abort, 1);
    });
    run({post, {Op::kAwait, 0, kBySdma, 0, 0, 1}});  // a wait that nothing ends but the host
    host.join();
    CHECK(!status.failure && handshakes[0].grant == 0);

    status.abort = 0, grid = {}, launch.call[2] = 9;
    run({take});
    CHECK(status.failure == kDisagreement && status.call[2] == 9 && status.detail[2] == 0);
    CHECK(status.call_number == 1);
  });
}

// A producer's mistake, for ThreadSanitizer to report: it reuses a source before any signal.
void planted_race() {
  Rig rig;
  rig.engine.start();
  CHECK(put_signal(rig.queue, rig.to(0), rig.from(0), 4, rig.counters, kPatient));
  rig.engine.wake();
  rig.source[0] = 0;
  CHECK(wait_signal(rig.counters, 1, kPatient));
}

// And one for AddressSanitizer: it registers more memory than it has.
void planted_overflow() {
  Rig rig;
  rig.engine.register_memory(&rig, rig.to(0), 4097, nullptr);
  CHECK(put(rig.queue, rig.to(1), rig.from(0), 4093, kPatient));
  rig.engine.settle();
}

void rejections() {
  const auto edited = [](Packet packet, int word, u32 bits) {
    return packet.words[word] |= bits, packet;
  };
  const auto ring = [](Rig& r, u64 wptr, u64 doorbell) {
    *r.queue.wptr = kStart + wptr, *r.queue.doorbell = kStart + doorbell;
  };
  const u32 zeros[63] = {};
  const std::vector<std::pair<const char*, std::function<void(Rig&)>>> cases = {
      {"unknown opcode", [&](Rig& r) { r.raw(Packet{{99}}); }},
      {"reserved bits",
       [&](Rig& r) { r.raw(edited(copy_packet(r.to(0), r.from(0), 4), 0, 1 << 27)); }},
      {"reserved word 2",
       [&](Rig& r) { r.raw(edited(copy_packet(r.to(0), r.from(0), 4), 2, 1 << 16)); }},
      {"reserved word 5", [&](Rig& r) { r.raw(edited(add_packet(r.to(0), 1), 5, 1)); }},
      {"above the limit",
       [&](Rig& r) { r.raw(copy_packet(r.to(0), r.from(0), kMaxCopyBytes + 1)); }},
      {"above the limit", [&](Rig& r) { r.raw(copy_packet(r.to(0), r.from(0), 0)); }},
      {"misaligned", [&](Rig& r) { r.raw(add_packet(r.to(1), 1)); }},
      {"misaligned", [&](Rig& r) { r.raw(timestamp_packet(address_of(&r.counters[1]))); }},
      {"overlap", [&](Rig& r) { r.raw(copy_packet(r.to(1), r.to(0), 5)); }},
      {"end of the address", [&](Rig& r) { r.raw(copy_packet(r.to(0), -4ull, 5)); }},
      {"outside registered", [&](Rig& r) { r.raw(copy_packet(r.to(1), r.from(0), 4093)); }},
      {"outside registered", [&](Rig& r) { r.raw(copy_packet(r.to(0), r.from(1), 4093)); }},
      {"cuts packet", [&](Rig& r) { r.raw(copy_packet(r.to(0), r.from(0), 4).words, 6); }},
      {"crosses the end", [&](Rig& r) { r.raw(zeros, 63), r.raw(add_packet(r.to(0), 1)); }},
      {"DEADDEAD", [&](Rig& r) { ring(r, 32, 32); }},
      {"backwards", [&](Rig& r) { ring(r, 0, -32ull); }},
      {"multiple of 4", [&](Rig& r) { ring(r, 32, 30); }},
      {"past wptr", [&](Rig& r) { ring(r, 0, 32); }},
      {"overran rptr", [&](Rig& r) { ring(r, kRingBytes, kRingBytes); }},
  };
  for (const auto& [reason, misuse] : cases) {
    Rig rig;
    misuse(rig);
    rig.engine.settle();
    std::printf("%s: %s\n", reason, rig.engine.fault() ? rig.engine.fault() : "accepted");
    CHECK(rig.engine.fault() && std::strstr(rig.engine.fault(), reason));
    CHECK(rig.target == std::vector<u32>(1024));
  }
}

}  // namespace

int main(int, char** arguments) {
  const std::map<std::string, void (*)()> cases = {
      {"print_packets", print_packets},
      {"wrap_around", wrap_around},
      {"full_ring", full_ring},
      {"transfer_longer_than_the_ring", transfer_longer_than_the_ring},
      {"concurrent_producers", concurrent_producers},
      {"copies_are_unordered_until_a_barrier", copies_are_unordered_until_a_barrier},
      {"optional_packets", optional_packets},
      {"collective_kernel", collective_kernel},
      {"planted_race", planted_race},
      {"planted_overflow", planted_overflow},
      {"rejections", rejections},
  };
  cases.at(arguments[1])();
  std::puts("done");
}
