#include "proxy_engine.h"

#include <algorithm>
#include <chrono>

#include "thread.h"

namespace sdmacoll {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double kStayAwakeSeconds = 200e-6;
constexpr double kLongestNapSeconds = 1e-3;
constexpr double kIdleNapSeconds = 0.5;  // with only host queues, whose producers wake us
constexpr double kNapShare = 0.125;   // of the time waited so far, which bounds the delay it adds
constexpr size_t kMostPending = 256;  // for each ring; bounds the events
constexpr int kBatchCopies = 16;      // taken from one ring before the next has its turn
constexpr u64 kOwnSignals = 0;

}  // namespace

ProxyThread::ProxyThread(GpuRuntime* runtime, int device, u64 stream)
    : copier_(runtime, stream), device_(device) {
  std::thread([this] { run(); }).detach();
}

void ProxyThread::add_ring(const u32* words, u64 bytes, RingControl* control) {
  std::lock_guard lock(mutex_);
  Ring& ring = rings_.emplace_back();
  ring.words = words;
  ring.bytes = bytes;
  ring.control = control;
  ring_count_ = rings_.size();
  wake();
}

const Queue* ProxyThread::create_host_queue(u64 bytes) {
  std::unique_lock lock(mutex_);
  HostQueue& host = host_queues_.emplace_back();
  lock.unlock();
  host.memory.resize(bytes / sizeof(u64));
  RingControl& control = host.control;
  host.queue = {
      host.memory.data(),   bytes,          &control.rptr, &control.wptr, &control.doorbell,
      &control.quiets_done, &host.producers};
  const u64 quiets = address_of(&control.quiets_done);
  register_signals(kOwnSignals, quiets, quiets, sizeof(u64), &progress_bell_);
  add_ring(reinterpret_cast<const u32*>(host.memory.data()), bytes, &control);
  ++host_ring_count_;
  return &host.queue;
}

void ProxyThread::add_proxy_op(ProxyOp* proxy_op) {
  std::lock_guard lock(mutex_);
  new_proxy_ops_.push_back(proxy_op);
  has_new_proxy_ops_ = true;
  wake();
}

void ProxyThread::register_signals(u64 owner, u64 device_address, u64 host_address, u64 bytes,
                                   Bell* bell) {
  std::lock_guard lock(mutex_);
  signals_.push_back({owner, device_address, host_address, bytes, bell});
}

void ProxyThread::unregister(u64 owner) {
  std::lock_guard lock(mutex_);
  const auto owned = [owner](const Signals& signals) { return signals.owner == owner; };
  signals_.erase(std::remove_if(signals_.begin(), signals_.end(), owned), signals_.end());
}

bool ProxyThread::idle() {
  std::lock_guard lock(mutex_);
  return std::all_of(rings_.begin(), rings_.end(), [](const Ring& ring) {
    return ring.finished == load_system(&ring.control->doorbell);
  });
}

void ProxyThread::request_stop() {
  stopping_ = true;
  wake();
}

void ProxyThread::run() {
  become_background_thread("sdmacoll-proxy");
  try {
    copier_.enter(device_);
    serve();
  } catch (const std::exception& error) {
    fault_ = error.what();
    faulted_ = true;
    ring_bell(&progress_bell_);
  }
  copier_.close();
  stopped_ = true;
}

void ProxyThread::serve() {
  std::vector<Ring*> rings;
  auto last_work = Clock::now();
  for (u64 seen = 0;;) {
    const u64 wakes = load_system(&wakes_);
    if (stopping_) return;
    if (rings.size() != ring_count_) {
      std::lock_guard lock(mutex_);
      while (rings.size() < rings_.size()) rings.push_back(&rings_[rings.size()]);
    }
    // A wake counts as work, since it may announce a kernel that has yet to start.
    bool worked = run_proxy_ops() || wakes != seen;
    bool must_poll = rings.size() != host_ring_count_ || !proxy_ops_.empty();
    seen = wakes;
    for (Ring* ring : rings) {
      worked |= fetch(*ring);
      worked |= retire(*ring);
      must_poll |= !ring->pending.empty();
    }
    const auto now = Clock::now();
    const double waited = std::chrono::duration<double>(now - last_work).count();
    if (worked) {
      last_work = now;
    } else if (waited < kStayAwakeSeconds) {
      back_off();
    } else {
      const double polling = std::min(waited * kNapShare, kLongestNapSeconds);
      nap(&wake_bell_, {&wakes_, wakes + 1}, must_poll ? polling : kIdleNapSeconds);
    }
  }
}

bool ProxyThread::run_proxy_ops() {
  if (has_new_proxy_ops_) {
    std::lock_guard lock(mutex_);
    proxy_ops_.insert(proxy_ops_.end(), new_proxy_ops_.begin(), new_proxy_ops_.end());
    new_proxy_ops_.clear();
    has_new_proxy_ops_ = false;
  }
  bool worked = false;
  for (size_t i = proxy_ops_.size(); i--;) {
    const ProxyOp::Outcome outcome = proxy_ops_[i]->serve(copier_);
    worked |= outcome == ProxyOp::kWorked;
    if (outcome == ProxyOp::kOver) {
      proxy_ops_[i]->dismissed_ = true;
      proxy_ops_.erase(proxy_ops_.begin() + i);
    }
  }
  return worked;
}

bool ProxyThread::fetch(Ring& ring) {
  const u64 doorbell = read_doorbell(*ring.control, ring.bytes, ring.fetched);
  if (doorbell == ring.fetched || ring.pending.size() >= kMostPending) return false;
  for (int copies = 0;
       ring.fetched < doorbell && copies < kBatchCopies && ring.pending.size() < kMostPending;) {
    const Command command = next_command(ring.words, ring.bytes, doorbell, ring.fetched);
    if (command.op == kOpCopy) {
      copier_.copy(command.target, command.source, command.bytes);
      ring.copying = true;
      ++copies;
    } else if (command.op == kOpAtomic) {
      if (!command.target) reject("a signal has a null target");
      defer(ring, command.target, command.value);
    } else if (command.op != kOpNop) {
      reject("the proxy runs copies and atomics, not opcode %u", command.op);
    }
  }
  if (ring.pending.empty() || ring.pending.back().end != ring.fetched) defer(ring, 0, 0);
  store_system(&ring.control->rptr, ring.fetched);  // after our reads of those slots
  ring_bell(&progress_bell_);
  return true;
}

void ProxyThread::defer(Ring& ring, u64 target, u64 addend) {
  ring.pending.push_back({ring.copying ? copier_.mark() : 0, target, addend, ring.fetched});
  ring.copying = false;
}

bool ProxyThread::retire(Ring& ring) {
  bool retired = false;
  for (; !ring.pending.empty(); ring.pending.pop_front(), retired = true) {
    Pending& next = ring.pending.front();
    if (!copier_.has_passed(next.event)) break;
    if (next.target) add(next.target, next.addend);
    ring.finished = next.end;
  }
  return retired;
}

void ProxyThread::add(u64 target, u64 addend) {
  std::lock_guard lock(mutex_);  // so that nothing touches a range once unregister() has returned
  for (const auto base : {&Signals::device_address, &Signals::host_address}) {
    for (const Signals& signals : signals_) {
      const u64 offset = target - signals.*base;
      if (offset >= signals.bytes || signals.bytes - offset < sizeof(u64)) continue;
      __atomic_fetch_add(reinterpret_cast<u64*>(signals.host_address + offset), addend,
                         __ATOMIC_SEQ_CST);  // after the event that showed the copies had landed
      if (signals.bell) ring_bell(signals.bell);
      return;
    }
  }
  reject("the signal at %llX lies outside registered memory", target);
}

}  // namespace sdmacoll
