#include "net_mpi.h"

#include <algorithm>
#include <cstring>

#include "net_worker.h"

namespace sdmacoll {

namespace {

constexpr int kAmTag = 0, kFinalized = -1;
// MPI has nothing to sleep on, so naps grow with the time since anything moved.
constexpr double kShortestNap = 30e-6, kLongestNap = 1e-3, kIdleOverNap = 32;

struct Sum {
  MpiHandle request;
  long long own, total;
};

}  // namespace

MpiNet::MpiNet(const u64* calls, u64* callers) : callers_(callers) {
  std::memcpy(&mpi_, calls, sizeof mpi_);
}

int MpiNet::start(NetWorker* worker) {
  worker_ = worker;
  return 0;
}

size_t MpiNet::add_communicator(MpiHandle handle) {
  const Guard guard(*worker_);
  communicators_.push_back({handle, 0});
  return communicators_.size() - 1;
}

void* MpiNet::send(Peer& peer, const void* am, size_t bytes) {
  return start_send(mpi_.isend, peer, kAmTag, am, bytes);
}

void* MpiNet::send_bulk(Peer& peer, u64 tag, const void* data, size_t bytes) {
  return start_send(mpi_.issend, peer, tag, data, bytes);
}

void* MpiNet::start_send(MpiCalls::Send call, Peer& peer, u64 tag, const void* data, size_t bytes) {
  Request request{0, peer.communicator, false};
  Communicator& over = communicators_[peer.communicator];
  const int code = is_finished_ || peer.failure
                       ? kFinalized
                       : call(data, bytes, mpi_.byte, peer.rank, tag, over.handle, &request.handle);
  over.in_transit += !code;
  return track(peer, code, request);
}

void* MpiNet::receive_bulk(Peer& peer, u64 tag, void* data, size_t bytes) {
  Request request{0, peer.communicator, true};
  const MpiHandle over = communicators_[peer.communicator].handle;
  const int code = is_finished_
                       ? kFinalized
                       : mpi_.irecv(data, bytes, mpi_.byte, peer.rank, tag, over, &request.handle);
  return track(peer, code, request);
}

void* MpiNet::track(Peer& peer, int code, Request request) {
  if (!code && !is_over(request, &code)) return *requests_.insert(new Request(request)).first;
  if (!peer.failure) peer.failure = code;
  return nullptr;
}

bool MpiNet::is_over(Request& request, int* code) {
  MpiStatus status;
  int is_complete = 0, is_cancelled = 0;
  *code = mpi_.test(&request.handle, &is_complete, &status);
  if (is_complete && request.is_receive) {
    if (is_finished_) mpi_.test_cancelled(&status, &is_cancelled);
    communicators_[request.communicator].in_transit -= !is_cancelled;
  }
  return is_complete || *code;
}

bool MpiNet::settle(Peer& peer, void*& pending) {
  auto* const request = static_cast<Request*>(pending);
  int code = 0;
  if (request && (is_finished_ || !is_over(*request, &code))) return false;
  if (!peer.failure) peer.failure = code;
  requests_.erase(request);
  delete request;
  pending = nullptr;
  return true;
}

bool MpiNet::progress(bool) {
  if (is_finished_) return false;
  __atomic_add_fetch(callers_, 1, __ATOMIC_SEQ_CST);
  bool moved = take_arrivals();
  for (size_t index = 0; index < communicators_.size(); ++index) {
    moved |= probe(index, kAmTag);
  }
  if (moved) take_arrivals();
  __atomic_sub_fetch(callers_, 1, __ATOMIC_SEQ_CST);
  return moved;
}

bool MpiNet::probe(size_t communicator, int tag) {
  MpiHandle message = 0;
  MpiStatus status;
  int is_found = 0, bytes = 0;
  mpi_.improbe(mpi_.any_source, tag, communicators_[communicator].handle, &is_found, &message,
               &status);
  if (!is_found) return false;
  mpi_.get_count(&status, mpi_.byte, &bytes);
  Arrival& arrival = arrivals_.emplace_back(
      Arrival{{0, communicator, true}, std::move(spare_), static_cast<size_t>(bytes)});
  if (arrival.bytes.size() < arrival.size) arrival.bytes.resize(arrival.size);
  mpi_.imrecv(arrival.bytes.data(), bytes, mpi_.byte, &message, &arrival.request.handle);
  return true;
}

bool MpiNet::take_arrivals() {
  const size_t before = arrivals_.size();
  for (size_t index = 0; index < arrivals_.size();) {
    Arrival& arrival = arrivals_[index];
    int code;
    if (!is_over(arrival.request, &code)) {
      ++index;
      continue;
    }
    if (!code && !is_finished_) worker_->receive(arrival.bytes.data(), arrival.size);
    spare_ = std::move(arrival.bytes);
    arrivals_.erase(arrivals_.begin() + index);
  }
  return arrivals_.size() != before;
}

bool MpiNet::arm() {
  arm_bell(&bell_);
  return true;
}

void MpiNet::sleep(bool, double idle_seconds) {
  sleep_on(&bell_, std::clamp(idle_seconds / kIdleOverNap, kShortestNap, kLongestNap));
}

void MpiNet::finish() {
  const WithoutGil released(*worker_);
  std::vector<Sum> sums(communicators_.size());
  const auto add_up = [&](size_t index) {
    Sum& sum = sums[index] = {0, communicators_[index].in_transit, 0};
    mpi_.iallreduce(&sum.own, &sum.total, 1, mpi_.int64, mpi_.sum, communicators_[index].handle,
                    &sum.request);
  };
  const auto is_added = [&](Sum& sum) {
    MpiStatus status;
    int is_complete = 0;
    return mpi_.test(&sum.request, &is_complete, &status) || is_complete;
  };

  // The first sums only show that all ranks have come.
  std::unique_lock guard(worker_->acquire(), std::adopt_lock);
  for (size_t index = 0; index < sums.size(); ++index) add_up(index);
  guard.unlock();
  const auto have_all_come = [&] {
    const Guard alone(*worker_);
    return std::all_of(sums.begin(), sums.end(), is_added);
  };
  for (double moved_at = seconds_now(); !have_all_come();) {
    Bell silent{1};
    if (worker_->progress_inline()) moved_at = seconds_now();
    sleep_on(&silent, std::min((seconds_now() - moved_at) / kIdleOverNap, kLongestNap));
  }

  guard = std::unique_lock(worker_->acquire(), std::adopt_lock);
  is_finished_ = true;
  for (Request* request : requests_) {
    if (request->is_receive) mpi_.cancel(&request->handle);
  }
  for (size_t index = 0; index < sums.size(); ++index) add_up(index);
  for (bool is_done = false; !is_done; back_off()) {
    for (auto at = requests_.begin(); at != requests_.end();) {
      int code;
      at = is_over(**at, &code) ? requests_.erase(at) : std::next(at);
    }
    take_arrivals();
    is_done = requests_.empty();
    for (size_t index = 0; index < sums.size(); ++index) {
      probe(index, mpi_.any_tag);
      const bool is_known = is_added(sums[index]);
      is_done &= is_known && sums[index].total == 0;
      if (is_known && sums[index].total != 0) add_up(index);
    }
  }
}

}  // namespace sdmacoll
