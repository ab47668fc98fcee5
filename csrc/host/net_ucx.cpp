#include "net_ucx.h"

#include <poll.h>

#include "net_worker.h"

namespace sdmacoll {

using namespace ucx;

namespace {

constexpr unsigned kHandler = 0;
// UCX's descriptor stays silent for some completions, and its keepalive needs progress.
constexpr int kBusyMilliseconds = 1, kIdleMilliseconds = 100;

void record_failure(void* peer, void*, Status status) {
  static_cast<Peer*>(peer)->failure = status;
}

}  // namespace

Status UcxNet::on_message(void* net, const void*, size_t, void* data, size_t length, const void*) {
  UcxNet& self = *static_cast<UcxNet*>(net);
  self.has_message_ = true;
  self.worker_->receive(static_cast<char*>(data), length);
  return UCS_OK;
}

int UcxNet::start(NetWorker* worker) {
  worker_ = worker;
  const HandlerParams params{UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                                 UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
                             kHandler, UCP_AM_FLAG_WHOLE_MSG, on_message, this};
  Status status = ucp_.ucp_worker_set_am_recv_handler(workers_[kWatched], &params);
  for (int track = 0; track < kTracks && status == UCS_OK; ++track) {
    status = ucp_.ucp_worker_get_efd(workers_[track], descriptors_ + track);
  }
  return status;
}

void* UcxNet::endpoint(Peer& peer, Track track) {
  if (!peer.endpoints[track] && !peer.failure) {
    EndpointParams params{};
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                        UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.address = peer.addresses[track].data();
    params.err_mode = track == kWatched ? UCP_ERR_HANDLING_MODE_PEER : UCP_ERR_HANDLING_MODE_NONE;
    params.err_handler = {record_failure, &peer};
    const Status status = ucp_.ucp_ep_create(workers_[track], &params, peer.endpoints + track);
    if (status != UCS_OK) peer.failure = status;
    worker_->wake();
  }
  return peer.failure ? nullptr : peer.endpoints[track];
}

void* UcxNet::send(Peer& peer, const void* am, size_t bytes) {
  RequestParams params = kPlain;
  params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  params.flags = UCP_AM_SEND_FLAG_EAGER;
  void* const to = endpoint(peer, kWatched);
  return to ? ucp_.ucp_am_send_nbx(to, kHandler, nullptr, 0, am, bytes, &params) : nullptr;
}

void* UcxNet::send_bulk(Peer& peer, u64 tag, const void* data, size_t bytes) {
  void* const to = endpoint(peer, kWatched);
  return to ? ucp_.ucp_tag_send_sync_nbx(to, data, bytes, tag, &kPlain) : nullptr;
}

void* UcxNet::receive_bulk(Peer&, u64 tag, void* data, size_t bytes) {
  return ucp_.ucp_tag_recv_nbx(workers_[kWatched], data, bytes, tag, ~0ull, &kPlain);
}

bool UcxNet::settle(Peer& peer, void*& request) {
  auto status = static_cast<Status>(reinterpret_cast<intptr_t>(request));
  if (is_request(request)) {
    status = ucp_.ucp_request_check_status(request);
    if (status == UCS_INPROGRESS) return false;
    ucp_.ucp_request_free(request);
  }
  if (!peer.failure) peer.failure = status;
  request = nullptr;
  return true;
}

bool UcxNet::progress(bool with_rma) {
  has_message_ = false;
  const bool has_event = ucp_.ucp_worker_progress(workers_[kWatched]);
  const bool has_rma_event = with_rma && ucp_.ucp_worker_progress(workers_[kRma]);
  is_drained_ = !has_event && !has_rma_event;
  // Any other event may be a fragment of a peer's status, which must not keep a waiter awake.
  return has_message_ || has_rma_event || (has_event && worker_->has_fresh_slice());
}

bool UcxNet::arm() {
  return is_drained_ && ucp_.ucp_worker_arm(workers_[kWatched]) == UCS_OK &&
         ucp_.ucp_worker_arm(workers_[kRma]) == UCS_OK;
}

void UcxNet::sleep(bool has_work, double) {
  pollfd ready[] = {{descriptors_[kWatched], POLLIN, 0}, {descriptors_[kRma], POLLIN, 0}};
  poll(ready, kTracks, has_work ? kBusyMilliseconds : kIdleMilliseconds);
}

void* UcxNet::unpack_key(Peer& peer, const void* packed) {
  void* key = nullptr;
  if (void* const to = endpoint(peer, kRma))
    peer.failure = ucp_.ucp_ep_rkey_unpack(to, packed, &key);
  return key;
}

void* UcxNet::put(Peer& peer, const void* local, u64 bytes, u64 remote, void* key) {
  return ucp_.ucp_put_nbx(peer.endpoints[kRma], local, bytes, remote, key, &kPlain);
}

void* UcxNet::get(Peer& peer, void* local, u64 bytes, u64 remote, void* key) {
  return ucp_.ucp_get_nbx(peer.endpoints[kRma], local, bytes, remote, key, &kPlain);
}

// It always fetches, since the reply is the cheapest proof that it is done.
void* UcxNet::atomic(Peer& peer, int operation, u64 width, const u64* operand, u64* reply,
                     u64 remote, void* key) {
  RequestParams params = kPlain;
  params.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
  params.datatype = width << UCP_DATATYPE_SHIFT;
  params.reply_buffer = reply;
  return ucp_.ucp_atomic_op_nbx(peer.endpoints[kRma], operation, operand, 1, remote, key, &params);
}

void* UcxNet::flush(Peer& peer) { return ucp_.ucp_ep_flush_nbx(peer.endpoints[kRma], &kPlain); }

}  // namespace sdmacoll
