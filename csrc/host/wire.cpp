#include "wire.h"

#include <poll.h>

#include <algorithm>
#include <chrono>
#include <cstring>

#include "thread.h"
#include "zone.h"

namespace sdmacoll {

using namespace ucx;

namespace {

constexpr unsigned kHandler = 0;
constexpr u64 kInvitation = ~0ull;  // in place of a zone
constexpr double kStandbySeconds = 1e-3;
// UCX's descriptor stays silent for some completions, and its keepalive needs progress.
constexpr int kBusyMilliseconds = 1, kIdleMilliseconds = 100;
constexpr size_t kSpareBuffers = 8, kSmallestBuffer = 256;

void record_failure(void* peer, void*, Status status) {
  static_cast<Peer*>(peer)->failure = status;
}

}  // namespace

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

Wire::Wire(Calls* ucp, void* context, void* watched_worker, void* rma_worker, u64 name)
    : ucp(ucp), context(context), workers_{watched_worker, rma_worker}, name_(name) {}

Status Wire::start() {
  const HandlerParams params{UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                                 UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
                             kHandler, UCP_AM_FLAG_WHOLE_MSG, on_message, this};
  Status status = ucp->ucp_worker_set_am_recv_handler(workers_[kWatched], &params);
  for (int track = 0; track < kTracks && status == UCS_OK; ++track) {
    status = ucp->ucp_worker_get_efd(workers_[track], descriptors_ + track);
  }
  if (status == UCS_OK) thread_ = std::thread(&Wire::run, this);
  return status;
}

void Wire::stop() {
  stopping_ = true;
  ucp->ucp_worker_signal(workers_[kWatched]);
  thread_.join();
  lock.lock();  // for good: UCX's libraries are about to be finalised
}

Peer* Wire::meet(u64 name, const std::string& watched_address, const std::string& rma_address) {
  const std::lock_guard guard(lock);
  return &peers_.try_emplace(name, Peer{{watched_address, rma_address}}).first->second;
}

bool Wire::attend() {
  if (!attended_.load(std::memory_order_relaxed)) {
    attended_ = true;
    rouse();
  }
  const std::unique_lock guard(lock, std::try_to_lock);
  return guard && progress(rma_users || !working_.empty());
}

void Wire::stop_attending() {
  attended_ = false;
  ring_bell(&standby_);  // if that is missed, the thread is back within kStandbySeconds
}

u64 Wire::connections() {
  const std::lock_guard guard(lock);
  return std::count_if(peers_.begin(), peers_.end(),
                       [](const auto& named) { return named.second.endpoints[kWatched]; });
}

void Wire::call_on_release(void (*callback)()) {
  const std::lock_guard guard(lock);
  on_release = callback;
}

void* Wire::endpoint(Peer& peer, Track track) {
  if (!peer.endpoints[track] && peer.failure == UCS_OK) {
    EndpointParams params{};
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                        UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.address = peer.addresses[track].data();
    params.err_mode = track == kWatched ? UCP_ERR_HANDLING_MODE_PEER : UCP_ERR_HANDLING_MODE_NONE;
    params.err_handler = {record_failure, &peer};
    const Status status = ucp->ucp_ep_create(workers_[track], &params, peer.endpoints + track);
    if (status != UCS_OK) peer.failure = status;
    rouse();
  }
  return peer.failure == UCS_OK ? peer.endpoints[track] : nullptr;
}

bool Wire::may_use_rma(Peer& peer) {
  if (!peer.is_invited && endpoint(peer, kRma)) {
    peer.is_invited = true;
    send(peer, pack({0, 0, kInvitation}));
  }
  return peer.has_invited;
}

Bytes Wire::pack(const Parcel& parcel, const void* first, const void* second) {
  const size_t size = sizeof parcel + parcel.bytes[0] + parcel.bytes[1];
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
  bytes.parcel() = parcel;
  char* const body = bytes.data.get() + sizeof parcel;
  if (first) std::memcpy(body, first, parcel.bytes[0]);
  if (second) std::memcpy(body + parcel.bytes[0], second, parcel.bytes[1]);
  return bytes;
}

void Wire::send(Peer& peer, Bytes bytes) {
  void* outcome = nullptr;
  if (void* const to = endpoint(peer, kWatched)) {
    bytes.parcel().sender = name_;
    bytes.parcel().number = peer.sent++;
    RequestParams params = kPlain;
    params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
    params.flags = UCP_AM_SEND_FLAG_EAGER;
    outcome = ucp->ucp_am_send_nbx(to, kHandler, nullptr, 0, bytes.data.get(), bytes.size, &params);
  }
  if (settle(peer, outcome)) return recycle(std::move(bytes));
  sending_.push_back({&peer, outcome, std::move(bytes)});
  rouse();
}

void Wire::recycle(Bytes bytes) {
  if (spare_.size() < kSpareBuffers) spare_.push_back(std::move(bytes));
}

bool Wire::settle(Peer& peer, void*& outcome) {
  auto status = static_cast<Status>(reinterpret_cast<intptr_t>(outcome));
  if (is_request(outcome)) {
    status = ucp->ucp_request_check_status(outcome);
    if (status == UCS_INPROGRESS) return false;
    ucp->ucp_request_free(outcome);
  }
  if (peer.failure == UCS_OK) peer.failure = status;
  outcome = nullptr;
  return true;
}

void Wire::add(Zone* zone, u64 id) { zones_[id] = zone; }

void Wire::remove(u64 id) {
  working_.erase(std::remove(working_.begin(), working_.end(), zones_[id]), working_.end());
  zones_.erase(id);
}

void Wire::note_work(Zone* zone) {
  if (std::find(working_.begin(), working_.end(), zone) == working_.end()) {
    working_.push_back(zone);
  }
  rouse();
}

Status Wire::on_message(void* wire, const void*, size_t, void* data, size_t length, const void*) {
  Wire& self = *static_cast<Wire*>(wire);
  Parcel parcel;
  if (length < sizeof parcel) return UCS_OK;
  std::memcpy(&parcel, data, sizeof parcel);
  const auto found = self.peers_.find(parcel.sender);
  if (found == self.peers_.end() || length != sizeof parcel + parcel.bytes[0] + parcel.bytes[1]) {
    return UCS_OK;
  }
  Peer& peer = found->second;
  peer.heard_at = seconds_now();
  if (parcel.number != peer.received) {
    peer.early.emplace(parcel.number, std::string(static_cast<char*>(data), length));
    return UCS_OK;
  }
  self.deliver(peer, static_cast<char*>(data));
  while (const auto next = peer.early.extract(++peer.received)) {
    self.deliver(peer, next.mapped().data());
  }
  return UCS_OK;
}

void Wire::deliver(Peer& from, const char* data) {
  Parcel parcel;
  std::memcpy(&parcel, data, sizeof parcel);
  if (parcel.zone == kInvitation) {
    from.has_invited = true;
    return inviters_.push_back(&from);
  }
  const auto found = zones_.find(parcel.zone);
  if (found != zones_.end()) found->second->receive(parcel, data + sizeof parcel);
}

bool Wire::progress(bool with_rma) {
  bool moved = ucp->ucp_worker_progress(workers_[kWatched]);
  if (with_rma) moved |= ucp->ucp_worker_progress(workers_[kRma]) != 0;
  for (; !inviters_.empty(); inviters_.pop_back()) may_use_rma(*inviters_.back());
  for (size_t i = sending_.size(); i--;) {
    if (!settle(*sending_[i].peer, sending_[i].outcome)) continue;
    std::swap(sending_[i], sending_.back());
    recycle(std::move(sending_.back().bytes));
    sending_.pop_back();
  }
  for (size_t i = working_.size(); i--;) {
    if (!working_[i]->work(moved)) working_.erase(working_.begin() + i);
  }
  return moved;
}

void Wire::rouse() {  // `asleep_` is set under the lock, so whoever has left work since sees it
  if (asleep_.load(std::memory_order_relaxed) && asleep_.exchange(false)) {
    ucp->ucp_worker_signal(workers_[kWatched]);
  }
}

void Wire::run() {
  become_background_thread("sdmacoll-ucx");
  while (!stopping_) {
    arm_bell(&standby_);
    if (attended_.exchange(false)) {
      sleep_on(&standby_, kStandbySeconds);
      continue;
    }
    std::unique_lock guard(lock);
    bool is_busy = progress(true);
    for (int track = 0; track < kTracks && !is_busy; ++track) {
      is_busy = ucp->ucp_worker_arm(workers_[track]) != UCS_OK;
    }
    const int milliseconds =
        sending_.empty() && working_.empty() ? kIdleMilliseconds : kBusyMilliseconds;
    asleep_ = !is_busy;
    guard.unlock();
    if (is_busy) {
      back_off();  // the lock is not fair, and a caller may be waiting for it
      continue;
    }
    pollfd ready[] = {{descriptors_[kWatched], POLLIN, 0}, {descriptors_[kRma], POLLIN, 0}};
    poll(ready, kTracks, milliseconds);
    asleep_ = false;
  }
}

}  // namespace sdmacoll
