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
    : runtime_(*runtime), device_(device), stream_(stream) {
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
    int mode = kCaptureRelaxed;  // or our event queries would spoil another thread's capture
    check(runtime_.set_device(device_), "selecting the device");
    check(runtime_.exchange_capture_mode(&mode), "relaxing the capture mode");
    serve();
  } catch (const std::exception& error) {
    fault_ = error.what();
    faulted_ = true;
    ring_bell(&progress_bell_);
  }
  for (const u64 event : spare_events_) runtime_.event_destroy(event);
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
    bool worked = wakes != seen;
    bool must_poll = rings.size() != host_ring_count_;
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

bool ProxyThread::fetch(Ring& ring) {
  const u64 start = ring.fetched;
  const u64 doorbell = load_system(&ring.control->doorbell);
  if (doorbell == start || ring.pending.size() >= kMostPending) return false;
  if (doorbell - start >= ring.bytes || doorbell % 4) {
    reject("the doorbell, %llu, does not fit a ring that was read up to %llu", doorbell, start);
  }
  for (int copies = 0;
       ring.fetched < doorbell && copies < kBatchCopies && ring.pending.size() < kMostPending;) {
    const u64 position = ring.fetched & (ring.bytes - 1);
    const Command command = decode(ring.words + position / 4, (doorbell - ring.fetched) / 4,
                                   (ring.bytes - position) / 4);
    ring.fetched += 4 * command.words;
    if (command.op == kOpCopy) {
      if (const int code =
              runtime_.copy_async(command.target, command.source, command.bytes, stream_)) {
        reject("copying %llu bytes from %llX to %llX failed: %s", command.bytes, command.source,
               command.target, runtime_.error_name(code).c_str());
      }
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
  store_system(&ring.control->rptr, ring.fetched);
  ring_bell(&progress_bell_);
  return true;
}

void ProxyThread::defer(Ring& ring, u64 target, u64 addend) {
  u64 event = 0;
  if (ring.copying) {
    if (spare_events_.empty()) {
      check(runtime_.event_create(&event, kEventWithoutTiming), "creating an event");
    } else {
      event = spare_events_.back();
      spare_events_.pop_back();
    }
    check(runtime_.event_record(event, stream_), "recording an event");
    ring.copying = false;
  }
  ring.pending.push_back({event, target, addend, ring.fetched});
}

bool ProxyThread::retire(Ring& ring) {
  bool retired = false;
  for (; !ring.pending.empty(); ring.pending.pop_front(), retired = true) {
    const Pending& next = ring.pending.front();
    if (next.event) {
      const int code = runtime_.event_query(next.event);
      if (code == kNotReady) break;
      check(code, "a copy");
      spare_events_.push_back(next.event);
    }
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
                         __ATOMIC_SEQ_CST);
      if (signals.bell) ring_bell(signals.bell);
      return;
    }
  }
  reject("the signal at %llX lies outside registered memory", target);
}

void ProxyThread::check(int code, const char* action) {
  if (code) reject("%s failed: %s", action, runtime_.error_name(code).c_str());
}

}  // namespace sdmacoll
