#include "net_worker.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>

#include "net_region.h"
#include "thread.h"

namespace sdmacoll {

namespace {

constexpr u64 kInvitation = ~0ull;  // in place of a net region
constexpr double kStandbySeconds = 1e-3;
// No network says when a part of a slice has moved, so for this long one counts as moving.
constexpr double kSliceSeconds = 20e-3;
constexpr size_t kSpareBuffers = 8, kSmallestBuffer = 256, kSlicesAtOnce = 16;

}  // namespace

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

int NetWorker::start(bool with_thread) {
  const int code = net.start(this);
  if (!code && with_thread) thread_ = std::thread(&NetWorker::run, this);
  return code;
}

void NetWorker::stop_thread() {
  stopping_ = true;
  net.wake();
  if (thread_.joinable()) thread_.join();
}

void NetWorker::stop() {
  stop_thread();
  lock.lock();  // for good: the network's libraries are about to be finalised
}

std::mutex& NetWorker::acquire() {
  while (!lock.try_lock()) {
    if (hooks.yield_mpi && hooks.yield_mpi()) continue;
    lock.lock();
    break;
  }
  return lock;
}

Peer* NetWorker::meet(u64 name, const Peer& peer) {
  const Guard guard(*this);
  return &peers_.try_emplace(name, peer).first->second;
}

bool NetWorker::progress_inline() {
  if (!polled_.load(std::memory_order_relaxed)) {
    polled_ = true;
    wake();
  }
  const WithoutGil released(*this);
  const std::unique_lock guard(lock, std::try_to_lock);
  if (!guard && hooks.yield_mpi) hooks.yield_mpi();
  return guard && (progress(rma_users || !working_.empty()) || (!rma && has_fresh_slice()));
}

bool NetWorker::has_fresh_slice() const {
  return !moving_.empty() && seconds_now() < slice_started_at_ + kSliceSeconds;
}

void NetWorker::stop_polling() {
  if (!has_thread()) progress_inline();
  polled_ = false;
  ring_bell(&standby_);  // if that is missed, the thread is back within kStandbySeconds
}

u64 NetWorker::connections() {
  const Guard guard(*this);
  return std::count_if(peers_.begin(), peers_.end(),
                       [](const auto& named) { return named.second.sent; });
}

void NetWorker::call_on_release(void (*callback)()) {
  const Guard guard(*this);
  on_release = callback;
}

Bulk* NetWorker::open_bulk(Peer& peer, Bell* bell, bool is_send, u64 tag, size_t scratch_bytes) {
  char* const scratch = scratch_bytes ? static_cast<char*>(std::malloc(scratch_bytes)) : nullptr;
  if (scratch_bytes && !scratch) return nullptr;
  if (is_send) {
    const Guard guard(*this);
    do tag = last_tag_ = net.tag_after(last_tag_);
    while (!open_tags_.insert(tag).second);
  }
  return new Bulk{0, tag, scratch, &peer, bell, is_send};
}

Condition NetWorker::move_slice(Bulk* bulk, u64 address, u64 bytes) {
  const Guard guard(*this);
  const Condition landed{&bulk->slices, bulk->slices + 1};
  void* const data = reinterpret_cast<void*>(address);
  bulk->request = bulk->is_send ? net.send_bulk(*bulk->peer, bulk->tag, data, bytes)
                                : net.receive_bulk(*bulk->peer, bulk->tag, data, bytes);
  if (!settle(*bulk)) {
    moving_.push_back(bulk);
    slice_started_at_ = seconds_now();
    wake();
  }
  return landed;
}

bool NetWorker::settle(Bulk& bulk) {
  bulk.is_active = !net.settle(*bulk.peer, bulk.request);
  if (bulk.is_active) return false;
  if (!bulk.peer->failure) store_system(&bulk.slices, bulk.slices + 1);
  if (bulk.bell) ring_bell(bulk.bell);
  if (bulk.is_closed) destroy(&bulk);
  return true;
}

void NetWorker::close_bulk(Bulk* bulk) {
  const Guard guard(*this);
  bulk->is_closed = true;
  if (!bulk->is_active) destroy(bulk);
}

void NetWorker::destroy(Bulk* bulk) {
  if (bulk->is_send) open_tags_.erase(bulk->tag);
  std::free(bulk->scratch);
  delete bulk;
}

bool NetWorker::may_use_rma(Peer& peer) {
  if (!peer.is_invited && rma->connect(peer)) {
    peer.is_invited = true;
    send(peer, pack({0, 0, kInvitation}));
  }
  return peer.has_invited;
}

Bytes NetWorker::pack(const ActiveMessage& am, const void* first, const void* second) {
  const size_t size = sizeof am + am.bytes[0] + am.bytes[1];
  Bytes bytes{};
  if (!spare_.empty()) {
    bytes = std::move(spare_.back());
    spare_.pop_back();
  }
  if (bytes.room < size) {
    bytes.room = std::max(size, kSmallestBuffer);
    bytes.data.reset(new char[bytes.room]);
  }
  bytes.size = size;
  bytes.am() = am;
  char* const body = bytes.data.get() + sizeof am;
  if (first) std::memcpy(body, first, am.bytes[0]);
  if (second) std::memcpy(body + am.bytes[0], second, am.bytes[1]);
  return bytes;
}

void NetWorker::send(Peer& peer, Bytes bytes) {
  bytes.am().sender = peer.own_name;
  bytes.am().number = peer.sent++;
  void* request = net.send(peer, bytes.data.get(), bytes.size);
  if (net.settle(peer, request)) return recycle(std::move(bytes));
  ++peer.unsettled;
  sending_.push_back({&peer, request, std::move(bytes)});
  wake();
}

void NetWorker::recycle(Bytes bytes) {
  if (spare_.size() < kSpareBuffers) spare_.push_back(std::move(bytes));
}

bool NetWorker::is_sending_bulk(const Peer& peer, const Bell* bell) const {
  return std::any_of(moving_.begin(), moving_.end(), [&](const Bulk* bulk) {
    return bulk->is_send && bulk->peer == &peer && bulk->bell == bell;
  });
}

void NetWorker::add(NetRegion* region, u64 id) { regions_[id] = region; }

void NetWorker::remove(u64 id, const Bell* bell) {
  for (Bulk* bulk : moving_) bulk->bell = bulk->bell == bell ? nullptr : bulk->bell;
  regions_.erase(id);
}

void NetWorker::note_work(NetRegion* region) {
  if (std::find(working_.begin(), working_.end(), region) == working_.end()) {
    working_.push_back(region);
  }
  wake();
}

void NetWorker::note_leaving(NetRegion* region) {
  {
    const std::lock_guard guard(leaving_lock_);
    leaving_.push_back(region);
    has_leaving_ = true;
  }
  net.wake();
}

void NetWorker::receive(const char* data, size_t length) {
  ActiveMessage am;
  if (length < sizeof am) return;
  std::memcpy(&am, data, sizeof am);
  const auto found = peers_.find(am.sender);
  if (found == peers_.end() || length != sizeof am + am.bytes[0] + am.bytes[1]) return;
  Peer& peer = found->second;
  peer.heard_at = seconds_now();
  if (am.number != peer.received) {
    peer.early.emplace(am.number, std::string(data, length));
    return;
  }
  deliver(peer, data);
  while (const auto next = peer.early.extract(++peer.received)) deliver(peer, next.mapped().data());
}

void NetWorker::deliver(Peer& from, const char* data) {
  ActiveMessage am;
  std::memcpy(&am, data, sizeof am);
  if (am.region == kInvitation) {
    from.has_invited = true;
    return inviters_.push_back(&from);
  }
  const auto found = regions_.find(am.region);
  if (found != regions_.end()) found->second->receive(am, data + sizeof am);
}

bool NetWorker::progress(bool with_rma) {
  heard_liveness = false;
  bool moved = net.progress(with_rma) && !heard_liveness;
  for (; !inviters_.empty(); inviters_.pop_back()) may_use_rma(*inviters_.back());
  for (size_t i = sending_.size(); i--;) {
    if (!net.settle(*sending_[i].peer, sending_[i].request)) continue;
    --sending_[i].peer->unsettled;
    std::swap(sending_[i], sending_.back());
    recycle(std::move(sending_.back().bytes));
    sending_.pop_back();
  }
  for (size_t left = std::min(moving_.size(), kSlicesAtOnce); left--;) {
    if (settle(*moving_.front())) {
      moving_.pop_front();
      moved = true;
    } else {
      moving_.splice(moving_.end(), moving_, moving_.begin());
    }
  }
  if (has_leaving_.load(std::memory_order_relaxed)) {
    const std::lock_guard guard(leaving_lock_);
    for (; !leaving_.empty(); leaving_.pop_back()) leaving_.back()->begin_leaving();
    has_leaving_ = false;
  }
  for (size_t i = working_.size(); i--;) {
    NetRegion* const region = working_[i];
    if (region->work(moved)) continue;
    working_.erase(working_.begin() + i);
    region->retire_if_released();
  }
  return moved;
}

void NetWorker::wake() {  // `asleep_` is set under the lock, so whoever has left work since sees it
  if (asleep_.load(std::memory_order_relaxed) && asleep_.exchange(false)) net.wake();
}

void NetWorker::run() {
  become_background_thread("sdmacoll-net");
  double moved_at = seconds_now();
  while (!stopping_) {
    arm_bell(&standby_);
    if (polled_.exchange(false)) {
      sleep_on(&standby_, kStandbySeconds);
      continue;
    }
    std::unique_lock guard(lock);
    const bool is_busy = progress(true) || !net.arm();
    const bool has_work = !(sending_.empty() && working_.empty() && moving_.empty());
    moved_at = is_busy ? seconds_now() : std::max(moved_at, slice_started_at_);
    asleep_ = !is_busy;
    guard.unlock();
    if (is_busy) {
      back_off();  // the lock is not fair, and a caller may be waiting for it
      continue;
    }
    net.sleep(has_work, seconds_now() - moved_at);
    if (!asleep_.exchange(false)) moved_at = seconds_now();
  }
}

}  // namespace sdmacoll
