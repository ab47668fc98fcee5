// Carries one team's SDMA packets to ranks on other machines, as a proxy operation of the proxy
// thread.
//
// A COPY is cut into chunks. Each is copied to pinned memory, put into the peer's pinned inbox,
// and copied to its GPU by the peer's network proxy, which then raises any signal and returns an
// ack. Acks are the credits, and what a quiet waits for. Where UCX knows the GPU's memory, a long
// COPY instead borrows a key to its target and is put straight there, and an empty chunk
// follows. Either way, a rank's GPU memory is safe once its network proxy is over.
#pragma once

#include "net_region.h"
#include "proxy_engine.h"

namespace sdmacoll {

// An off-node address has the top bit, then a rank, a region, and an offset in that. Region 0 is
// the rank's post, which is pinned memory for signals and handshakes. Region i is its arena i - 1.
constexpr u32 kOffNodeRegionShift = 40, kOffNodeRankShift = 48;
constexpr u64 kOffNode = 1ull << 63;
constexpr int kMostOffNodeRanks = 1 << 15;

inline u64 off_node_address(int rank, u64 region, u64 offset) {
  return kOffNode | static_cast<u64>(rank) << kOffNodeRankShift | region << kOffNodeRegionShift |
         offset;
}

struct NetProxyLayout {
  Span post;
  u64 post_for_kernels;
  u64 inbox,
      outbox;  // pinned. Each has a buffer for each rank, and the inbox is the net region's window
  u64 buffer_bytes;
  u64 mailboxes;
  const u64* arena_bases;
  const u64* arena_sizes;  // 0 for those that are yet to come
  u64 arenas;
  const u64* closed;  // nonzero once this rank has left the team, or failed
  bool stays_mapped;  // whether the GPU memory that packets name stays valid after that
  bool is_direct;     // every rank's UCX can reach its GPU's memory
};

class NetProxy final : public ProxyOp {
 public:
  static u64 box_bytes() { return sizeof(Box); }

  NetProxy(NetRegion* net_region, int rank, int size, const NetProxyLayout& layout);
  // Before the proxy has it. A quiet names `control->quiets_done` by the address `quiets`.
  void add_ring(const u32* words, u64 bytes, RingControl* control, u64 quiets);

  // Any thread may ask these.
  bool awaits(int rank) const { return contacts_[rank].is_awaited; }
  bool is_busy() const;
  const char* fault() const { return faulted_ ? fault_.c_str() : nullptr; }

  Outcome serve(Copier& copier) override;

 private:
  static constexpr u64 kMostChunks = 64;  // without an ack, to one rank

  // A get is an ask, and the put that answers it.
  enum Kind : u64 { kPut, kAsk, kAnswer, kBorrow };

  struct Chunk {
    Kind kind;
    u64 source;  // an offset in the buffer; of an ask, an off-node address
    u64 target, bytes;
    u64 signal;  // an off-node address, or 0
  };

  struct Key {
    u64 address;  // 0 for a refusal
    char packed[1016];
  };

  // In the mailboxes. Only the rank that it is for writes it.
  struct Box {
    u64 shipped, acks, keys;
    Key key;
    Chunk chunks[kMostChunks];
  };

  struct Leg {
    Chunk chunk;
    u64 event;       // follows its copy
    u64 buffer_end;  // outgoing ones have these two
    bool ends_order;
  };

  struct Contact {
    std::deque<Chunk> orders;  // whole packets, whose source is an address here
    std::deque<Leg> outgoing, incoming;
    u64 ordered = 0, delivered = 0, asked = 0, answered = 0;
    u64 shipped = 0, acks = 0, taken = 0;
    u64 buffer_start = 0, buffer_end = 0;  // what is in use, never wrapped
    enum { kReady, kBorrowing, kPutting, kRefused } direct = kReady;
    u64 keys = 0;
    Condition landing{};
    Registration registration{};
    std::atomic<bool> is_awaited{false};
  };

  struct Debt {
    int rank;
    u64 ordered, asked;
  };

  struct Ring {
    const u32* words;
    u64 bytes;
    RingControl* control;
    u64 quiets_address;
    std::deque<std::vector<Debt>> quiets;
  };

  bool work(Copier& copier);
  bool fetch(Ring& ring);
  void take_packet(Ring& ring, const Command& command);
  void order(int rank, const Chunk& whole);
  bool settle(Ring& ring);
  bool load(Copier& copier, int rank);
  bool put_directly(int rank, Chunk& order);
  void register_memory(int rank, const Chunk& chunk);
  bool ship(Copier& copier, int rank);
  bool unload(Copier& copier, int rank);
  bool acknowledge(Copier& copier, int rank);
  int rank_of(u64 address) const;
  u64 locate(u64 address, u64 bytes) const;
  u64 off_node_address_of(u64 address, u64 bytes) const;
  Box& box(int rank) const { return reinterpret_cast<Box*>(layout_.mailboxes)[rank]; }

  NetRegion& net_region_;
  const int rank_, size_;
  const NetProxyLayout layout_;
  std::vector<Contact> contacts_;
  std::vector<Ring> rings_;
  size_t backlog_ = 0;  // orders, to all ranks
  bool has_given_up_ = false, has_left_ = false;
  std::atomic<bool> faulted_{false};
  std::string fault_;  // written once, before faulted_
};

}  // namespace sdmacoll
