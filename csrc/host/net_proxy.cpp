#include "net_proxy.h"

#include <algorithm>
#include <chrono>
#include <cstddef>

#include "thread.h"

namespace sdmacoll {
namespace {

using Clock = std::chrono::steady_clock;

constexpr u64 kShortPut = 8 << 10;  // up to here, the bytes travel with their signal
// These two bound what a kernel that never asks for a quiet can pile up in the network's queues.
constexpr size_t kPacketsBetweenQuiets = 256, kMostQuiets = 8;
constexpr double kStayAwakeSeconds = 200e-6, kLongestNapSeconds = 1e-3, kIdleNapSeconds = 0.5;
constexpr double kNapShare = 0.125;  // of the time waited so far, which bounds the delay it adds

struct Server {
  std::mutex mutex;
  std::vector<NetProxy*> newcomers;
  std::thread thread;
  pid_t owner = 0;
  std::atomic<bool> is_stopping{false};
  u64 wakes = 0;
  Bell bell{};
};

Server& server = *new Server;  // never destroyed, as the thread may outlive main()

u64 place_of(u64 address) { return kInWindow | (address & ((1ull << kOffNodeRankShift) - 1)); }

}  // namespace

NetProxy::NetProxy(NetRegion* region, int size, const NetProxyLayout& layout)
    : region_(*region),
      layout_(layout),
      ring_(*reinterpret_cast<ProxyRing*>(layout.pinned.address)),
      unconfirmed_(size) {
  std::lock_guard lock(server.mutex);
  if (!server.owner) server.thread = std::thread(run_thread);
  server.owner = getpid();
  server.newcomers.push_back(this);
  wake();
}

void NetProxy::wake() {
  __atomic_fetch_add(&server.wakes, 1, __ATOMIC_SEQ_CST);
  __atomic_thread_fence(__ATOMIC_SEQ_CST);  // idle naps are long, so none may be missed
  ring_bell(&server.bell);
}

Bell* NetProxy::wake_bell() { return &server.bell; }

void NetProxy::stop_thread() {
  if (server.owner != getpid() || server.is_stopping.exchange(true)) return;
  wake();
  server.thread.join();
}

void NetProxy::run_thread() {
  become_background_thread("sdmacoll-proxy");
  std::vector<NetProxy*> proxies;
  auto moved_at = Clock::now();
  for (u64 seen = 0;;) {
    const u64 wakes = load_system(&server.wakes);
    if (server.is_stopping) return;
    bool moved = wakes != seen;  // a wake may announce a kernel that has yet to start
    if (moved) {
      std::lock_guard lock(server.mutex);
      proxies.insert(proxies.end(), server.newcomers.begin(), server.newcomers.end());
      server.newcomers.clear();
      seen = wakes;
    }
    for (size_t index = proxies.size(); index--;) {
      NetProxy& proxy = *proxies[index];
      moved |= proxy.serve();
      if (proxy.has_fault_ || (proxy.has_left_ && proxy.region_.is_released())) {
        proxies.erase(proxies.begin() + index);
        proxy.is_dismissed_ = true;
      }
    }
    if (moved) moved_at = Clock::now();
    const double waited = std::chrono::duration<double>(Clock::now() - moved_at).count();
    if (waited >= kStayAwakeSeconds) {
      nap(&server.bell, {&server.wakes, wakes + 1},
          proxies.empty() ? kIdleNapSeconds : std::min(waited * kNapShare, kLongestNapSeconds));
    } else if (!moved) {
      back_off();
    }
  }
}

bool NetProxy::is_busy() {
  if (settled_ == load_system(&ring_.doorbell)) return false;
  wants_quiet_ = true;
  return true;
}

bool NetProxy::serve() try {
  if (has_left_) return false;
  const bool is_closed = load_system(layout_.closed);
  const bool fetched = fetch(), moved = settle() || fetched;
  if (packets_ && (is_closed || wants_quiet_.exchange(false))) begin_quiet(false);
  if (!packets_ && quiets_.empty()) settled_ = ring_.rptr;
  if (is_closed && settled_ == load_system(&ring_.doorbell)) {
    has_left_ = true;
    region_.leave();
  }
  return moved;
} catch (const std::exception& error) {  // other teams go on
  fault_ = error.what();
  has_fault_ = true;
  return false;
}

bool NetProxy::fetch() {
  const u64 start = ring_.rptr, doorbell = load_system(&ring_.doorbell);
  if (doorbell - start >= ProxyRing::kBytes || doorbell % sizeof(Packet)) {
    reject("the doorbell, %llu, does not fit a ring that was read up to %llu", doorbell, start);
  }
  const auto command_at = [this](u64 position) {
    constexpr u64 kWords = sizeof(Packet) / sizeof(u32);
    return decode(ring_.words + position % ProxyRing::kBytes / sizeof(u32), kWords, kWords);
  };
  u64 fetched = start;
  while (fetched < doorbell && quiets_.size() < kMostQuiets) {
    const Command command = command_at(fetched);
    fetched += sizeof(Packet);
    const Command next = fetched < doorbell ? command_at(fetched) : Command{};
    fetched += take(command, next) ? sizeof(Packet) : 0;
    if (packets_ >= kPacketsBetweenQuiets) begin_quiet(false);
  }
  if (fetched != start) store_system(&ring_.rptr, fetched);
  return fetched != start;
}

// Returns whether it took the next packet too.
bool NetProxy::take(const Command& command, const Command& next) {
  const auto [op, words, target, bytes, source, value, mask] = command;
  if (op == kOpAtomic && target == layout_.for_kernels + offsetof(ProxyRing, quiets_done)) {
    begin_quiet(true);
  } else if (op == kOpAtomic && value == 1) {
    region_.put_signal(address(target), nullptr, 0, place_of(target));
  } else if (op != kOpCopy) {
    reject("only copies and signals cross the network, not this packet of opcode %u", op);
  } else if (source & kOffNode) {
    region_.transfer(address(source), false, locate(target, bytes), place_of(source), bytes);
  } else if (bytes > kShortPut) {
    region_.transfer(address(target), true, locate(source, bytes), place_of(target), bytes);
  } else {
    const bool signals = next.op == kOpAtomic && (next.target ^ target) >> kOffNodeRankShift == 0;
    const Iov piece{locate(source, bytes), place_of(target), bytes};
    region_.put_signal(address(target), &piece, 1, signals ? place_of(next.target) : kNoCounter);
    return signals;
  }
  return false;
}

void NetProxy::begin_quiet(bool is_asked) {
  Quiet& quiet = quiets_.emplace_back(Quiet{is_asked, {}});
  for (int rank : addressed_) {
    quiet.confirmations.push_back({rank, region_.quiet(rank)});
    ++unconfirmed_[rank];
  }
  addressed_.clear();
  packets_ = 0;
}

bool NetProxy::settle() {
  const size_t before = quiets_.size();
  for (; !quiets_.empty(); quiets_.pop_front()) {
    std::vector<Confirmation>& due = quiets_.front().confirmations;
    for (size_t index = due.size(); index--;) {
      if (!holds(due[index].condition)) continue;
      --unconfirmed_[due[index].rank];
      due.erase(due.begin() + index);
    }
    if (!due.empty()) break;
    if (quiets_.front().is_asked) store_system(&ring_.quiets_done, ring_.quiets_done + 1);
  }
  return quiets_.size() != before;
}

// Notes that a packet goes to the rank in an off-node address, and returns that.
int NetProxy::address(u64 off_node) {
  const int rank = static_cast<int>((off_node & ~kOffNode) >> kOffNodeRankShift);
  if (!(off_node & kOffNode) || static_cast<size_t>(rank) >= unconfirmed_.size()) {
    reject("%llX is no address on another machine", off_node);
  }
  if (!std::count(addressed_.begin(), addressed_.end(), rank)) addressed_.push_back(rank);
  ++packets_;
  return rank;
}

u64 NetProxy::locate(u64 for_kernels, u64 bytes) const {
  const u64 offset = for_kernels - layout_.for_kernels;
  if (offset > layout_.pinned.bytes || bytes > layout_.pinned.bytes - offset) {
    reject("the %llu bytes at %llX are not in the team's pinned memory", bytes, for_kernels);
  }
  return layout_.pinned.address + offset;
}

}  // namespace sdmacoll
