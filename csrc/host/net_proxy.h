// Carries a team's packets to ranks on other machines, as if the network were an SDMA engine.
//
// It reaches only pinned host memory, here and there: the window of its net region. Kernels copy to
// and from that themselves. So the one thread that serves all network proxies never calls the GPU's
// runtime, where it could be held up by the very kernel that waits for it.
#pragma once

#include <deque>
#include <string>

#include "decoder.h"
#include "net_region.h"

namespace sdmacoll {

// An off-node address has the top bit, then a rank, and an offset in that rank's pinned memory.
constexpr u32 kOffNodeRankShift = 48;
constexpr u64 kOffNode = 1ull << 63;
constexpr int kMostOffNodeRanks = 1 << 15;

inline u64 off_node_address(int rank, u64 offset) {
  return kOffNode | static_cast<u64>(rank) << kOffNodeRankShift | offset;
}

// In pinned memory, and zeros at first.
struct ProxyRing {
  static constexpr u64 kBytes = 16 << 10;

  u32 words[kBytes / sizeof(u32)];
  alignas(128) u64 wptr;  // kernels write these two
  u64 doorbell;
  alignas(128) u64 rptr;  // the proxy writes these two
  u64 quiets_done;
};

struct NetProxyLayout {
  Span pinned;        // it starts with the ring
  u64 for_kernels;    // its address there
  const u64* closed;  // nonzero once this rank has left the team, or failed
};

class NetProxy {
 public:
  // The thread serves it from now until it is dismissed.
  NetProxy(NetRegion* region, int size, const NetProxyLayout& layout);

  // Ends the thread's nap. Without it, a doorbell is noticed within about a millisecond.
  static void wake();
  static Bell* wake_bell();
  static void stop_thread();

  // Any thread may ask these.
  bool awaits(int rank) const { return unconfirmed_[rank] != 0; }
  bool is_busy();  // whether a packet may not have taken effect yet
  bool is_dismissed() const { return is_dismissed_; }
  const char* fault() const { return has_fault_ ? fault_.c_str() : nullptr; }

 private:
  struct Confirmation {
    int rank;
    Condition condition;
  };

  struct Quiet {
    bool is_asked;  // by a packet
    std::vector<Confirmation> confirmations;
  };

  static void run_thread();
  bool serve();  // returns whether anything moved
  bool fetch();
  bool take(const Command& command, const Command& next);
  void begin_quiet(bool is_asked);
  bool settle();
  int address(u64 off_node);
  u64 locate(u64 for_kernels, u64 bytes) const;

  NetRegion& region_;
  const NetProxyLayout layout_;
  ProxyRing& ring_;
  std::vector<int> addressed_;  // the ranks of packets since the last quiet
  size_t packets_ = 0;          // likewise
  std::deque<Quiet> quiets_;
  std::vector<std::atomic<int>> unconfirmed_;  // of each rank's quiets
  std::atomic<u64> settled_{0};                // packets below this position have taken effect
  std::atomic<bool> wants_quiet_{false}, is_dismissed_{false}, has_fault_{false};
  bool has_left_ = false;
  std::string fault_;  // written once, before has_fault_
};

}  // namespace sdmacoll
