// A net region over a fake UCX that records its calls. Each RMA call stays in progress until it is
// told to complete, and a flush proves nothing, as on InfiniBand.
#include <cstring>
#include <string>

#include "check.h"
#include "net_region.h"
#include "net_ucx.h"

using namespace sdmacoll;
using namespace sdmacoll::ucx;

namespace {

constexpr u64 kWindow = 1 << 20, kBytes = 100'000;

std::string calls;  // p for a put, f for a flush, g for a get and s for an active message
u64 read_at;
size_t started, completed;
char anything;

void* start(char call) {
  calls += call;
  return reinterpret_cast<void*>(++started);
}

Calls fake_ucx() {
  Calls ucp{};
  ucp.ucp_ep_create = [](void*, const EndpointParams*, void** endpoint) -> Status {
    *endpoint = &anything;
    return UCS_OK;
  };
  ucp.ucp_ep_rkey_unpack = [](void*, const void* packed, void** key) -> Status {
    *key = const_cast<void*>(packed);
    return UCS_OK;
  };
  ucp.ucp_rkey_destroy = [](void*) { calls += 'd'; };
  ucp.ucp_put_nbx = [](void*, const void*, size_t, uint64_t, void*, const RequestParams*) {
    return start('p');
  };
  ucp.ucp_ep_flush_nbx = [](void*, const RequestParams*) { return start('f'); };
  ucp.ucp_get_nbx = [](void*, void*, size_t bytes, uint64_t at, void*, const RequestParams*) {
    CHECK(bytes == 1);
    read_at = at;
    return start('g');
  };
  ucp.ucp_am_send_nbx = [](void*, unsigned, const void*, size_t, const void*, size_t,
                           const RequestParams*) -> void* {
    calls += 's';
    return nullptr;
  };
  ucp.ucp_request_check_status = [](void* request) -> Status {
    return reinterpret_cast<size_t>(request) <= completed ? UCS_OK : UCS_INPROGRESS;
  };
  ucp.ucp_worker_set_am_recv_handler = [](void*, const HandlerParams*) -> Status { return UCS_OK; };
  ucp.ucp_worker_get_efd = [](void*, int*) -> Status { return UCS_OK; };
  ucp.ucp_request_free = [](void*) {};
  ucp.ucp_worker_progress = [](void*) { return 0u; };
  return ucp;
}

// Completes what has been started, and returns the calls that this lets the net region make.
std::string after_completion(NetWorker& worker) {
  calls.clear();
  worker.progress_inline();
  CHECK(calls.empty());
  completed = started;
  worker.progress_inline();
  return calls;
}

}  // namespace

int main() {
  Calls ucp = fake_ucx();
  UcxNet net(&ucp, nullptr, nullptr, nullptr, 1);
  NetWorker worker(&net);
  CHECK(worker.start(false) == UCS_OK);
  Peer* const peer = worker.meet(2, {});
  peer->is_invited = peer->has_invited = true;
  Bell bell{};
  Layout layout{};
  layout.bell = &bell;
  NetRegion region(&worker, 7, 0, {nullptr, peer}, layout);
  region.learn_window(1, kWindow, "key");

  region.transfer(1, true, 4096, kInWindow | 8, kBytes);
  region.put_signal(1, nullptr, 0, 0);
  CHECK(calls == "pf");
  CHECK(after_completion(worker) == "g");
  CHECK(read_at == kWindow + 8 + kBytes - 1);
  CHECK(after_completion(worker) == "s");

  calls.clear();
  region.put_signal(1, nullptr, 0, 0);
  CHECK(calls == "s");  // with no put before it, a signal waits for nothing
  std::puts("in order");
}
