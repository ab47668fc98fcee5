// Serves rings of SDMA packets with the GPU runtime's copies, from a host thread.
//
// A COPY becomes an asynchronous copy on one private stream. An ATOMIC is done by the CPU, once the
// earlier copies of its ring have landed. Anything else, or a failed copy, stops it for good.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "bell.h"
#include "copier.h"

namespace sdmacoll {

// The words beside a ring. They start as zeros.
struct RingControl {
  alignas(128) u64 wptr;  // producers write these two
  u64 doorbell;
  alignas(128) u64 rptr;  // the proxy writes these two
  u64 quiets_done;
};

// For the reader of a ring of `bytes`, who has got as far as `fetched`.
inline u64 read_doorbell(const RingControl& control, u64 bytes, u64 fetched) {
  const u64 doorbell = load_system(&control.doorbell);
  if (doorbell - fetched >= bytes || doorbell % 4) {
    reject("the doorbell, %llu, does not fit a ring that was read up to %llu", doorbell, fetched);
  }
  return doorbell;
}

inline Command next_command(const u32* words, u64 bytes, u64 doorbell, u64& fetched) {
  const u64 position = fetched & (bytes - 1);
  const Command command =
      decode(words + position / 4, (doorbell - fetched) / 4, (bytes - position) / 4);
  fetched += 4 * command.words;
  return command;
}

// Other work for the proxy's thread, which polls it until it is over. It never waits.
class ProxyOp {
 public:
  enum Outcome { kIdle, kWorked, kOver };

  virtual ~ProxyOp() = default;
  virtual Outcome serve(Copier& copier) = 0;
  bool is_dismissed() const { return dismissed_; }  // the thread will not touch it again

 private:
  friend class ProxyThread;
  std::atomic<bool> dismissed_{false};
};

// Never destroyed, so that wake() and host queues stay safe to touch after the thread has ended.
class ProxyThread {
 public:
  ProxyThread(GpuRuntime* runtime, int device, u64 stream);

  // Serves a ring that kernels write. All are host addresses; `bytes` is a power of two.
  void add_ring(const u32* words, u64 bytes, RingControl* control);
  // Makes a ring for host threads to write.
  const Queue* create_host_queue(u64 bytes);

  void add_proxy_op(ProxyOp* proxy_op);

  // An ATOMIC may name these words by either address. `bell`, if any, is rung after it.
  void register_signals(u64 owner, u64 device_address, u64 host_address, u64 bytes, Bell* bell);
  void unregister(u64 owner);

  // Ends a nap early. Without it, a doorbell is noticed within about a millisecond.
  void wake() {
    __atomic_fetch_add(&wakes_, 1, __ATOMIC_SEQ_CST);  // whoever sees the count sees the doorbell
    __atomic_thread_fence(__ATOMIC_SEQ_CST);           // idle naps are long, so none may be missed
    ring_bell(&wake_bell_);
  }

  Bell* wake_bell() { return &wake_bell_; }          // for whoever has news for a proxy operation
  Bell* progress_bell() { return &progress_bell_; }  // rung when rptr or quiets_done moves
  const char* fault() const { return faulted_ ? fault_.c_str() : nullptr; }
  bool idle();  // whether every published packet has taken effect

  void request_stop();
  bool stopped() const { return stopped_; }

 private:
  // An ATOMIC that waits its turn. With no target, it only marks the end of some copies.
  struct Pending {
    u64 event;  // follows the copies before it, or 0 if there were none
    u64 target, addend;
    u64 end;  // ring position
  };

  struct Ring {
    const u32* words;
    u64 bytes;
    RingControl* control;
    u64 fetched = 0;
    std::atomic<u64> finished{0};  // packets below this position have taken effect
    bool copying = false;          // copies were issued after the last Pending
    std::deque<Pending> pending;
  };

  struct HostQueue {
    std::vector<u64> memory;
    RingControl control;
    ProducerState producers;
    Queue queue;
  };

  struct Signals {
    u64 owner, device_address, host_address, bytes;
    Bell* bell;
  };

  void run();
  void serve();
  bool run_proxy_ops();
  bool fetch(Ring& ring);
  bool retire(Ring& ring);
  void defer(Ring& ring, u64 target, u64 addend);
  void add(u64 target, u64 addend);

  Copier copier_;
  const int device_;
  std::vector<ProxyOp*> proxy_ops_;

  std::mutex mutex_;  // guards the four lists; never held over a runtime call, which may block
  std::deque<Ring> rings_;
  std::deque<HostQueue> host_queues_;
  std::vector<Signals> signals_;
  std::vector<ProxyOp*> new_proxy_ops_;
  std::atomic<bool> has_new_proxy_ops_{false};
  std::atomic<size_t> ring_count_{0}, host_ring_count_{0};

  std::atomic<bool> stopping_{false}, stopped_{false}, faulted_{false};
  std::string fault_;  // written once, before faulted_
  u64 wakes_ = 0;
  Bell wake_bell_{}, progress_bell_{};
};

}  // namespace sdmacoll
