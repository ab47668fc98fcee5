// This process's end of the network: its UCX workers, an ordered stream of parcels to each other
// process, and the thread that keeps them progressing. What parcels mean is in zone.h.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "bell.h"
#include "ucx_calls.h"

namespace sdmacoll {

class Zone;

// Parcels go through endpoints that detect failure. On those UCX has no atomics, and its puts over
// TCP are five times slower, so RMA has plain ones. Each kind has a worker, since UCX cannot tell
// two kinds of endpoint between the same workers apart.
enum Track { kWatched, kRma, kTracks };

// One UCX active message is this, followed by the bytes of its pieces.
struct Parcel {
  u64 sender;
  u64 number;  // UCX promises no order
  u64 zone;
  u32 kind;
  int rank;  // the sender's, in the zone
  u64 word;
  u64 places[2];
  u32 bytes[2];
};

struct Bytes {
  std::unique_ptr<char[]> data;
  size_t size, room;
  Parcel& parcel() const { return *reinterpret_cast<Parcel*>(data.get()); }
};

// Another process.
struct Peer {
  std::string addresses[kTracks];
  void* endpoints[kTracks];
  ucx::Status failure;  // UCS_OK while it can be reached
  double heard_at;
  u64 sent, received;
  bool is_invited, has_invited;  // to use RMA
  std::map<u64, std::string> early;
};

double seconds_now();

// It lasts as long as the process. The lock guards all of it and of its zones, and whoever holds
// the lock never waits for the GIL or for a peer.
class Wire {
 public:
  Wire(ucx::Calls* ucp, void* context, void* watched_worker, void* rma_worker, u64 name);

  // These take the lock themselves.
  ucx::Status start();
  void stop();
  Peer* meet(u64 name, const std::string& watched_address, const std::string& rma_address);
  // A waiting thread calls `attend` in its loop, which returns whether anything moved. Our thread
  // then stands back, since waking it for each packet would cost more than the packet.
  bool attend();
  void stop_attending();
  void note_exit() { exiting = true; }
  u64 connections();
  void call_on_release(void (*callback)());  // it runs on any thread, with the lock held

  // These need it held.
  void* endpoint(Peer& peer, Track track);  // null if the peer has failed
  // UCX's TCP transport crashes if a worker makes an endpoint to a peer whose put has half arrived.
  // So each side makes its own and then invites the other. Returns whether the peer has done so.
  bool may_use_rma(Peer& peer);
  Bytes pack(const Parcel& parcel, const void* first = nullptr, const void* second = nullptr);
  void send(Peer& peer, Bytes bytes);
  void add(Zone* zone, u64 id);
  void remove(u64 id);
  void note_work(Zone* zone);
  // Whether the outcome of a UCX call is final. A failure is the peer's from then on.
  bool settle(Peer& peer, void*& outcome);

  ucx::Calls* const ucp;
  void* const context;
  std::mutex lock;
  void (*on_release)() = nullptr;
  std::atomic<bool> exiting{false};
  std::atomic<int> rma_users{0};  // windows and loans, which peers may be writing

 private:
  struct Sending {
    Peer* peer;
    void* outcome;
    Bytes bytes;
  };

  static ucx::Status on_message(void* wire, const void*, size_t, void* data, size_t length,
                                const void*);
  void deliver(Peer& from, const char* data);
  void recycle(Bytes bytes);
  bool progress(bool with_rma);
  void rouse();
  void run();

  void* const workers_[kTracks];
  const u64 name_;
  std::unordered_map<u64, Peer> peers_;
  std::unordered_map<u64, Zone*> zones_;
  std::vector<Zone*> working_;
  std::vector<Peer*> inviters_;  // answered outside UCX's callback
  std::vector<Sending> sending_;
  std::vector<Bytes> spare_;
  int descriptors_[kTracks];
  std::thread thread_;
  std::atomic<bool> attended_{false}, asleep_{false}, stopping_{false};
  Bell standby_{};
};

}  // namespace sdmacoll
