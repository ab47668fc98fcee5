// What carries bytes between machines: UCX, or the job's MPI. The net worker's lock guards all of
// it, but for `sleep` and `wake`.
#pragma once

#include <map>
#include <string>

#include "bell.h"

namespace sdmacoll {

class NetWorker;

// UCX has a worker and endpoints for each: see net_ucx.h.
enum Track { kWatched, kRma, kTracks };

// Another process.
struct Peer {
  u64 own_name;  // by which it knows us
  int failure;   // the network's code, or 0 while it can be reached
  double heard_at;
  u64 sent, received;  // active messages
  size_t unsettled;    // of those sent
  std::map<u64, std::string> early;
  bool is_invited, has_invited;  // to use RMA

  std::string addresses[kTracks];  // these two over UCX
  void* endpoints[kTracks];
  size_t communicator;  // and these over MPI
  int rank;
};

// An operation returns a request for `Net::settle`, or null if it is over.
class Rma {
 public:
  virtual bool connect(Peer& peer) = 0;  // false if the peer has failed
  virtual void* unpack_key(Peer& peer, const void* packed) = 0;
  virtual void destroy_key(void* key) = 0;
  virtual void* put(Peer& peer, const void* local, u64 bytes, u64 remote, void* key) = 0;
  virtual void* get(Peer& peer, void* local, u64 bytes, u64 remote, void* key) = 0;
  virtual void* atomic(Peer& peer, int operation, u64 width, const u64* operand, u64* reply,
                       u64 remote, void* key) = 0;
  virtual void* flush(Peer& peer) = 0;
};

class Net {
 public:
  virtual int start(
      NetWorker* worker) = 0;  // to which it gives the active messages that come, in any order
  virtual Rma* rma() { return nullptr; }

  virtual void* send(Peer& peer, const void* am, size_t bytes) = 0;
  // A bulk transfer is a send and a receive with one tag. The send ends only once it is matched.
  virtual u64 tag_after(u64 tag) = 0;
  virtual void* send_bulk(Peer& peer, u64 tag, const void* data, size_t bytes) = 0;
  virtual void* receive_bulk(Peer& peer, u64 tag, void* data, size_t bytes) = 0;
  // Whether a request is over. A failure is the peer's from then on.
  virtual bool settle(Peer& peer, void*& request) = 0;
  virtual bool progress(bool with_rma) = 0;  // returns whether anything moved

  // For the worker's thread. It sleeps only if `arm` has returned true.
  virtual bool arm() = 0;
  virtual void sleep(bool has_work, double idle_seconds) = 0;
  virtual void wake() = 0;
};

}  // namespace sdmacoll
