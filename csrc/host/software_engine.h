// An SDMA engine in software: it executes rings of real packets on host memory.
//
// It exists to find producers' bugs, so it is as unhelpful as the hardware is allowed to be. It
// reads sources late, finishes adjacent copies in any order and each back to front, interleaves
// queues at random, moves rptr before copies land or long after, and poisons what it has fetched.
// Only an ATOMIC or a FENCE completes earlier copies. The first illegal packet stops it for good.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "bell.h"
#include "decoder.h"

namespace sdmacoll {

class SoftwareEngine {
 public:
  ~SoftwareEngine();

  // Starts the engine's thread. Without it, packets are executed only by settle().
  void start();

  // The queue lives as long as the engine. Its byte positions start at `position`.
  const Queue* create_queue(u64 ring_bytes, u64 position);

  // Packets may touch only registered memory. `bell`, if any, is rung after an ATOMIC there.
  void register_memory(const void* owner, u64 address, u64 bytes, Bell* bell);
  void unregister_memory(const void* owner);

  // A store cannot wake a thread, so a host producer calls this after it has rung doorbells.
  void wake();

  // Executes everything published so far, on the calling thread.
  void settle();

  Bell* progress_bell() { return &progress_bell_; }  // rung when rptr or quiets_done moves
  const char* fault() const;                         // why the engine stopped, or null
  u64 executed(Opcode op) const { return executed_[op]; }

 private:
  struct Ring {
    std::vector<u64> memory;
    alignas(64) u64 wptr, doorbell;
    ProducerState producers;
    alignas(64) u64 rptr, quiets_done;
    Queue queue;
    u64 fetched, last_doorbell;
    std::vector<Command> copies;  // fetched, and not yet landed
  };

  struct Range {
    const void* owner;
    u64 address, bytes;
    Bell* bell;
  };

  void serve();
  bool pass(bool finish);
  bool fetch(Ring& ring, u32 most);
  bool execute(Ring& ring, const Command& command);
  void land_copies(Ring& ring);
  void publish_rptr(Ring& ring);
  const Range& range_of(u64 address, u64 bytes) const;

  std::mutex mutex_;  // guards rings_, ranges_ and random_
  std::deque<Ring> rings_;
  std::vector<Range> ranges_;
  std::minstd_rand random_;

  std::thread thread_;
  std::atomic<bool> stopping_{false}, faulted_{false};
  std::string fault_;  // written once, before faulted_
  std::atomic<u64> executed_[kOpTimestamp + 1]{};
  u64 wakes_ = 0;
  Bell wake_bell_{}, progress_bell_{};
};

}  // namespace sdmacoll
