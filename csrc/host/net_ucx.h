// The network over UCX. Bulk transfers are its tagged messages.
//
// Both go through endpoints that detect failure. On those UCX has no atomics, and its puts over TCP
// are five times slower, so RMA has plain ones. Each kind has a worker, since UCX cannot tell two
// kinds of endpoint between the same workers apart.
#pragma once

#include "net.h"
#include "ucx_calls.h"

namespace sdmacoll {

class UcxNet final : public Net, public Rma {
 public:
  // No other process's `first_tag` is near this one's.
  UcxNet(ucx::Calls* ucp, void* context, void* watched_worker, void* rma_worker, u64 first_tag)
      : ucp_(*ucp),
        context_(context),
        workers_{watched_worker, rma_worker},
        first_tag_(first_tag) {}

  int start(NetWorker* worker) override;
  Rma* rma() override { return this; }
  void* send(Peer& peer, const void* am, size_t bytes) override;
  u64 tag_after(u64 tag) override { return (tag ? tag : first_tag_) + 1; }
  void* send_bulk(Peer& peer, u64 tag, const void* data, size_t bytes) override;
  void* receive_bulk(Peer& peer, u64 tag, void* data, size_t bytes) override;
  bool settle(Peer& peer, void*& request) override;
  bool progress(bool with_rma) override;
  bool arm() override;
  void sleep(bool has_work, double idle_seconds) override;
  void wake() override { ucp_.ucp_worker_signal(workers_[kWatched]); }

  bool connect(Peer& peer) override { return endpoint(peer, kRma); }
  void* unpack_key(Peer& peer, const void* packed) override;
  void destroy_key(void* key) override { ucp_.ucp_rkey_destroy(key); }
  void* put(Peer& peer, const void* local, u64 bytes, u64 remote, void* key) override;
  void* get(Peer& peer, void* local, u64 bytes, u64 remote, void* key) override;
  void* atomic(Peer& peer, int operation, u64 width, const u64* operand, u64* reply, u64 remote,
               void* key) override;
  void* flush(Peer& peer) override;

 private:
  static ucx::Status on_message(void* net, const void*, size_t, void* data, size_t length,
                                const void*);
  void* endpoint(Peer& peer, Track track);  // null if the peer has failed

  ucx::Calls& ucp_;
  void* const context_;
  void* const workers_[kTracks];
  const u64 first_tag_;
  int descriptors_[kTracks];
  NetWorker* worker_ = nullptr;
  bool has_message_ = false;  // in the last progress
  bool is_drained_ = false;   // by it. UCX signals only events that come after such a one
};

}  // namespace sdmacoll
