// The network over the job's own MPI, whose functions are found at run time.
//
// Active messages have tag 0 on private communicators, and are found by a matched probe: MPICH 5.0
// can lose a receive that is posted for any source. Bulk transfers have the other tags.
#pragma once

#include <cstdint>
#include <unordered_set>
#include <vector>

#include "net.h"

namespace sdmacoll {

// A handle is an int or a pointer. Either travels in one register, and starts a zeroed word.
using MpiHandle = std::uintptr_t;

struct MpiStatus {
  u64 words[8];
};

struct MpiCalls {
  using Send = int (*)(const void*, int, MpiHandle, int, int, MpiHandle, MpiHandle*);
  Send isend, issend;
  int (*irecv)(void*, int, MpiHandle, int, int, MpiHandle, MpiHandle*);
  int (*improbe)(int, int, MpiHandle, int*, MpiHandle*, MpiStatus*);
  int (*get_count)(const MpiStatus*, MpiHandle, int*);
  int (*imrecv)(void*, int, MpiHandle, MpiHandle*, MpiHandle*);
  int (*test)(MpiHandle*, int*, MpiStatus*);
  int (*cancel)(MpiHandle*);
  int (*test_cancelled)(const MpiStatus*, int*);
  int (*iallreduce)(const void*, void*, int, MpiHandle, MpiHandle, MpiHandle, MpiHandle*);
  MpiHandle byte, int64, sum;
  std::intptr_t any_source, any_tag, highest_tag;
};

class MpiNet final : public Net {
 public:
  // `calls` are the words of an MpiCalls. A thread counts itself among `callers` while it polls.
  MpiNet(const u64* calls, u64* callers);

  size_t add_communicator(MpiHandle handle);  // takes the lock, as does the next
  // At the start of MPI_Finalize. It serves peers until all have come, and then leaves MPI nothing
  // that is pending or unmatched.
  void finish();

  int start(NetWorker* worker) override;
  void* send(Peer& peer, const void* am, size_t bytes) override;
  u64 tag_after(u64 tag) override { return tag % mpi_.highest_tag + 1; }
  void* send_bulk(Peer& peer, u64 tag, const void* data, size_t bytes) override;
  void* receive_bulk(Peer& peer, u64 tag, void* data, size_t bytes) override;
  bool settle(Peer& peer, void*& request) override;
  bool progress(bool with_rma) override;
  bool arm() override;
  void sleep(bool has_work, double idle_seconds) override;
  void wake() override { ring_bell(&bell_); }

 private:
  struct Communicator {
    MpiHandle handle;
    long long in_transit;  // messages that we have sent, less those that we have received
  };

  struct Request {
    MpiHandle handle;
    size_t communicator;
    bool is_receive;
  };

  struct Arrival {
    Request request;
    std::vector<char> bytes;
    size_t size;
  };

  void* start_send(MpiCalls::Send call, Peer& peer, u64 tag, const void* data, size_t bytes);
  void* track(Peer& peer, int code, Request request);
  bool is_over(Request& request, int* code);
  bool probe(size_t communicator, int tag);
  bool take_arrivals();

  MpiCalls mpi_;
  u64* const callers_;
  NetWorker* worker_ = nullptr;
  std::vector<Communicator> communicators_;
  std::unordered_set<Request*> requests_;
  std::vector<Arrival> arrivals_;
  std::vector<char> spare_;
  bool is_finished_ = false;  // for all but `finish` itself
  Bell bell_{};
};

}  // namespace sdmacoll
