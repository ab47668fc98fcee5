// This process's end of a network: an ordered stream of active messages to each other process, bulk
// transfers, and the thread that keeps them progressing. What active messages mean is in
// net_region.h.
#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "net.h"

namespace sdmacoll {

class NetRegion;

// One short message is this, followed by the bytes of its pieces.
struct ActiveMessage {
  u64 sender;
  u64 number;  // no network promises an order
  u64 region;
  u32 kind;
  int rank;  // the sender's, in the net region
  u64 word;
  u64 places[2];
  u32 bytes[2];
};

struct Bytes {
  std::unique_ptr<char[]> data;
  size_t size, room;
  ActiveMessage& am() const { return *reinterpret_cast<ActiveMessage*>(data.get()); }
};

// One side of a long message, which moves a slice at a time.
struct Bulk {
  u64 slices;  // that are complete. One that fails never counts
  u64 tag;
  char* scratch;  // a slice's room, for a side whose own buffer will not do
  Peer* peer;
  Bell* bell;
  bool is_send, is_active, is_closed;
  void* request;
};

double seconds_now();

// Over MPI, the holder of our lock may be waiting for MPI's, whose holder may be in a callback that
// waits for the GIL or for ours. So a thread lets go of both before it waits.
struct LockHooks {
  void* (*release_gil)();  // returns null if this thread does not hold it
  void (*retake_gil)(void* state);
  int (*yield_mpi)();  // likewise 0
};

// It lasts as long as the process. The lock guards all of it and of its net regions, and whoever
// holds the lock never waits for a peer.
class NetWorker {
 public:
  explicit NetWorker(Net* net, LockHooks hooks = {}) : net(*net), rma(net->rma()), hooks(hooks) {}

  std::mutex& acquire();  // the lock. `Guard` does it for a thread that may have the GIL

  // These take the lock themselves.
  int start(bool with_thread);  // without it, only waiting threads make progress
  bool has_thread() const { return thread_.joinable(); }
  void stop_thread();  // callers then make all progress
  void stop();
  Peer* meet(u64 name, const Peer& peer);
  // A waiting thread calls `progress_inline` in its loop, which returns whether anything moved. Our
  // thread then stands back, since waking it for each packet would cost more than the packet.
  bool progress_inline();
  void stop_polling();
  void note_exit() { exiting = true; }
  u64 connections();
  void call_on_release(void (*callback)());  // it runs on any thread, with the lock held

  // A send gets a tag that no other open one has, and ignores `tag`. Null if there is no memory.
  Bulk* open_bulk(Peer& peer, Bell* bell, bool is_send, u64 tag, size_t scratch_bytes);
  Condition move_slice(Bulk* bulk, u64 address, u64 bytes);
  void close_bulk(Bulk* bulk);  // a slice that is under way goes on

  void note_leaving(NetRegion* region);  // never waits for the lock, as a finalizer may call it

  // These need it held.
  void receive(const char* data, size_t length);
  // UCX's TCP transport crashes if a worker makes an endpoint to a peer whose put has half arrived.
  // So each side makes its own and then invites the other. Returns whether the peer has done so.
  bool may_use_rma(Peer& peer);
  Bytes pack(const ActiveMessage& am, const void* first = nullptr, const void* second = nullptr);
  void send(Peer& peer, Bytes bytes);
  bool is_sending_bulk(const Peer& peer, const Bell* bell) const;
  bool has_fresh_slice() const;
  void add(NetRegion* region, u64 id);
  void remove(u64 id, const Bell* bell);
  void note_work(NetRegion* region);
  void wake();

  Net& net;
  Rma* const rma;  // or null
  const LockHooks hooks;
  std::mutex lock;
  void (*on_release)() = nullptr;
  bool heard_liveness = false;  // which is no progress, or a waiter that asks would never sleep
  std::atomic<bool> exiting{false};
  std::atomic<int> rma_users{0};  // windows, which peers may be writing

 private:
  struct Sending {
    Peer* peer;
    void* request;
    Bytes bytes;
  };

  void deliver(Peer& from, const char* data);
  void recycle(Bytes bytes);
  bool settle(Bulk& bulk);
  void destroy(Bulk* bulk);
  bool progress(bool with_rma);
  void run();

  std::unordered_map<u64, Peer> peers_;
  std::unordered_map<u64, NetRegion*> regions_;
  std::vector<NetRegion*> working_;
  std::mutex leaving_lock_;
  std::vector<NetRegion*> leaving_;
  std::atomic<bool> has_leaving_{false};
  std::vector<Peer*> inviters_;  // answered outside UCX's callback
  std::vector<Sending> sending_;
  std::vector<Bytes> spare_;
  std::list<Bulk*> moving_;
  std::unordered_set<u64> open_tags_;
  u64 last_tag_ = 0;
  double slice_started_at_ = 0;
  std::thread thread_;
  std::atomic<bool> polled_{false}, asleep_{false}, stopping_{false};
  Bell standby_{};
};

class WithoutGil {
 public:
  explicit WithoutGil(const NetWorker& worker)
      : hooks_(worker.hooks), state_(hooks_.release_gil ? hooks_.release_gil() : nullptr) {}
  ~WithoutGil() noexcept(false) {  // Python ends a daemon thread here, by unwinding
    if (state_) hooks_.retake_gil(state_);
  }

 private:
  const LockHooks& hooks_;
  void* const state_;
};

class Guard : WithoutGil, std::lock_guard<std::mutex> {
 public:
  explicit Guard(NetWorker& worker)
      : WithoutGil(worker), lock_guard(worker.acquire(), std::adopt_lock) {}
};

}  // namespace sdmacoll
