// The part of UCX's interface that we use, declared here so that building needs no UCX.
// Each structure is a prefix of the real one: UCX reads only the fields that its mask names.
// tests/native/ucx_declarations.cpp compares everything with the real headers.
#pragma once

#include <dlfcn.h>
#include <sys/socket.h>

#include <cstdint>
#include <cstdio>

namespace sdmacoll::ucx {

// The oldest interface that has everything below. A newer number makes old libraries warn.
constexpr unsigned kApiMajor = 1, kApiMinor = 13;

using Status = int8_t;

// clang-format off
#define SDMACOLL_UCX_CONSTANTS(X) \
  X(UCS_OK, 0) X(UCS_INPROGRESS, 1) X(UCS_ERR_NO_MEMORY, -4) X(UCS_ERR_INVALID_PARAM, -5) \
  X(UCS_ERR_MESSAGE_TRUNCATED, -9) X(UCS_ERR_BUSY, -15) X(UCS_ERR_CANCELED, -16) \
  X(UCS_ERR_ENDPOINT_TIMEOUT, -80) \
  X(UCS_ERR_LAST, -100) X(UCS_THREAD_MODE_SERIALIZED, 1) X(UCS_CONFIG_PRINT_CONFIG, 1) \
  X(UCP_FEATURE_TAG, 1) X(UCP_FEATURE_RMA, 2) X(UCP_FEATURE_AMO32, 4) X(UCP_FEATURE_AMO64, 8) \
  X(UCP_FEATURE_WAKEUP, 16) X(UCP_FEATURE_STREAM, 32) X(UCP_FEATURE_AM, 64) \
  X(UCP_AM_HANDLER_PARAM_FIELD_ID, 1) X(UCP_AM_HANDLER_PARAM_FIELD_FLAGS, 2) \
  X(UCP_AM_HANDLER_PARAM_FIELD_CB, 4) X(UCP_AM_HANDLER_PARAM_FIELD_ARG, 8) \
  X(UCP_AM_FLAG_WHOLE_MSG, 1) X(UCP_AM_SEND_FLAG_EAGER, 2) \
  X(UCP_PARAM_FIELD_FEATURES, 1) X(UCP_PARAM_FIELD_MT_WORKERS_SHARED, 32) \
  X(UCP_ATTR_FIELD_MEMORY_TYPES, 4) X(UCP_WORKER_PARAM_FIELD_THREAD_MODE, 1) \
  X(UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, 1) X(UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE, 2) \
  X(UCP_EP_PARAM_FIELD_ERR_HANDLER, 4) X(UCP_EP_PARAM_FIELD_SOCK_ADDR, 16) \
  X(UCP_EP_PARAM_FIELD_FLAGS, 32) X(UCP_EP_PARAM_FIELD_CONN_REQUEST, 64) \
  X(UCP_EP_PARAMS_FLAGS_CLIENT_SERVER, 1) X(UCP_EP_CLOSE_FLAG_FORCE, 1) \
  X(UCP_ERR_HANDLING_MODE_NONE, 0) X(UCP_ERR_HANDLING_MODE_PEER, 1) \
  X(UCP_LISTENER_PARAM_FIELD_SOCK_ADDR, 1) X(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER, 4) \
  X(UCP_LISTENER_ATTR_FIELD_SOCKADDR, 1) \
  X(UCP_MEM_MAP_PARAM_FIELD_ADDRESS, 1) X(UCP_MEM_MAP_PARAM_FIELD_LENGTH, 2) \
  X(UCP_MEM_MAP_PARAM_FIELD_FLAGS, 4) X(UCP_MEM_MAP_ALLOCATE, 2) \
  X(UCP_MEM_ATTR_FIELD_ADDRESS, 1) \
  X(UCP_OP_ATTR_FIELD_DATATYPE, 8) X(UCP_OP_ATTR_FIELD_FLAGS, 16) \
  X(UCP_OP_ATTR_FIELD_REPLY_BUFFER, 32) X(UCP_DATATYPE_SHIFT, 3) \
  X(UCP_STREAM_RECV_FLAG_WAITALL, 1) \
  X(UCP_ATOMIC_OP_ADD, 0) X(UCP_ATOMIC_OP_SWAP, 1) X(UCP_ATOMIC_OP_CSWAP, 2) \
  X(UCP_ATOMIC_OP_AND, 3) X(UCP_ATOMIC_OP_OR, 4) X(UCP_ATOMIC_OP_XOR, 5) \
  X(UCS_MEMORY_TYPE_HOST, 0) X(UCS_MEMORY_TYPE_CUDA, 1) X(UCS_MEMORY_TYPE_CUDA_MANAGED, 2) \
  X(UCS_MEMORY_TYPE_ROCM, 3) X(UCS_MEMORY_TYPE_ROCM_MANAGED, 4)
// clang-format on

#define SDMACOLL_UCX_CONSTANT(name, value) name = value,
enum Constant { SDMACOLL_UCX_CONSTANTS(SDMACOLL_UCX_CONSTANT) };

struct SocketAddress {
  const sockaddr* addr;
  socklen_t addrlen;
};

struct ErrorHandler {
  void (*cb)(void* arg, void* endpoint, Status status);
  void* arg;
};

struct ConnectionHandler {
  void (*cb)(void* request, void* arg);
  void* arg;
};

struct ContextParams {
  uint64_t field_mask, features;
  size_t request_size;
  void *request_init, *request_cleanup;
  uint64_t tag_sender_mask;
  int mt_workers_shared;
};

struct ContextAttr {
  uint64_t field_mask;
  size_t request_size;
  int thread_mode;
  uint64_t memory_types;
};

struct WorkerParams {
  uint64_t field_mask;
  int thread_mode;
};

struct EndpointParams {
  uint64_t field_mask;
  const void* address;
  int err_mode;
  ErrorHandler err_handler;
  void* user_data;
  unsigned flags;
  SocketAddress sockaddr;
  void* conn_request;
};

struct ListenerParams {
  uint64_t field_mask;
  SocketAddress sockaddr;
  ConnectionHandler accept_handler, conn_handler;
};

struct ListenerAttr {
  uint64_t field_mask;
  sockaddr_storage sockaddr;
};

struct MemoryParams {
  uint64_t field_mask;
  void* address;
  size_t length;
  unsigned flags;
};

struct MemoryAttr {
  uint64_t field_mask;
  void* address;
};

struct RequestParams {
  uint32_t op_attr_mask, flags;
  void *request, *cb;
  uint64_t datatype;
  void *user_data, *reply_buffer;
  // UCX copies this structure whole in places, so it must be readable to the real one's end.
  uint64_t unused[8];
};

struct HandlerParams {
  uint64_t field_mask;
  unsigned id;
  uint32_t flags;
  Status (*cb)(void* arg, const void* header, size_t, void* data, size_t, const void* params);
  void* arg;
};

struct TagInfo {
  uint64_t sender_tag;
  size_t length;
};

// clang-format off
#define SDMACOLL_UCX_CALLS(X) \
  X(ucs_status_string, const char*, Status) \
  X(ucp_get_version, void, unsigned*, unsigned*, unsigned*) \
  X(ucp_config_read, Status, const char*, const char*, void**) \
  X(ucp_config_modify, Status, void*, const char*, const char*) \
  X(ucp_config_print, void, const void*, FILE*, const char*, int) \
  X(ucp_config_release, void, void*) \
  X(ucp_init_version, Status, unsigned, unsigned, const ContextParams*, const void*, void**) \
  X(ucp_context_query, Status, void*, ContextAttr*) \
  X(ucp_context_print_info, void, void*, FILE*) \
  X(ucp_cleanup, void, void*) \
  X(ucp_worker_create, Status, void*, const WorkerParams*, void**) \
  X(ucp_worker_destroy, void, void*) \
  X(ucp_worker_print_info, void, void*, FILE*) \
  X(ucp_worker_get_address, Status, void*, void**, size_t*) \
  X(ucp_worker_release_address, void, void*, void*) \
  X(ucp_worker_progress, unsigned, void*) \
  X(ucp_worker_get_efd, Status, void*, int*) \
  X(ucp_worker_arm, Status, void*) \
  X(ucp_worker_signal, Status, void*) \
  X(ucp_worker_fence, Status, void*) \
  X(ucp_worker_flush_nbx, void*, void*, const RequestParams*) \
  X(ucp_listener_create, Status, void*, const ListenerParams*, void**) \
  X(ucp_listener_query, Status, void*, ListenerAttr*) \
  X(ucp_listener_reject, Status, void*, void*) \
  X(ucp_listener_destroy, void, void*) \
  X(ucp_ep_create, Status, void*, const EndpointParams*, void**) \
  X(ucp_ep_flush_nbx, void*, void*, const RequestParams*) \
  X(ucp_ep_close_nbx, void*, void*, const RequestParams*) \
  X(ucp_mem_map, Status, void*, const MemoryParams*, void**) \
  X(ucp_mem_query, Status, void*, MemoryAttr*) \
  X(ucp_mem_unmap, Status, void*, void*) \
  X(ucp_rkey_pack, Status, void*, void*, void**, size_t*) \
  X(ucp_rkey_buffer_release, void, void*) \
  X(ucp_ep_rkey_unpack, Status, void*, const void*, void**) \
  X(ucp_rkey_ptr, Status, void*, uint64_t, void**) \
  X(ucp_rkey_destroy, void, void*) \
  X(ucp_put_nbx, void*, void*, const void*, size_t, uint64_t, void*, const RequestParams*) \
  X(ucp_get_nbx, void*, void*, void*, size_t, uint64_t, void*, const RequestParams*) \
  X(ucp_atomic_op_nbx, void*, void*, int, const void*, size_t, uint64_t, void*, \
    const RequestParams*) \
  X(ucp_tag_send_nbx, void*, void*, const void*, size_t, uint64_t, const RequestParams*) \
  X(ucp_tag_send_sync_nbx, void*, void*, const void*, size_t, uint64_t, const RequestParams*) \
  X(ucp_tag_recv_nbx, void*, void*, void*, size_t, uint64_t, uint64_t, const RequestParams*) \
  X(ucp_tag_probe_nb, void*, void*, uint64_t, uint64_t, int, TagInfo*) \
  X(ucp_tag_msg_recv_nbx, void*, void*, void*, size_t, void*, const RequestParams*) \
  X(ucp_stream_send_nbx, void*, void*, const void*, size_t, const RequestParams*) \
  X(ucp_stream_recv_nbx, void*, void*, void*, size_t, size_t*, const RequestParams*) \
  X(ucp_worker_set_am_recv_handler, Status, void*, const HandlerParams*) \
  X(ucp_am_send_nbx, void*, void*, unsigned, const void*, size_t, const void*, size_t, \
    const RequestParams*) \
  X(ucp_request_check_status, Status, void*) \
  X(ucp_request_free, void, void*)
// clang-format on

struct Calls {
#define SDMACOLL_UCX_POINTER(name, result, ...) result (*name)(__VA_ARGS__);
  SDMACOLL_UCX_CALLS(SDMACOLL_UCX_POINTER)

  // Returns the name of a function that the library lacks, or null.
  const char* bind(void* library) {
#define SDMACOLL_UCX_BIND(name, ...) \
  if (!(name = reinterpret_cast<decltype(name)>(dlsym(library, #name)))) return #name;
    SDMACOLL_UCX_CALLS(SDMACOLL_UCX_BIND)
    return nullptr;
  }
};

constexpr RequestParams kPlain{};

// An operation returns null when it is done already, a small negative status, or a request.
inline bool is_request(const void* outcome) {
  return outcome && reinterpret_cast<uintptr_t>(outcome) < static_cast<uintptr_t>(UCS_ERR_LAST);
}

}  // namespace sdmacoll::ucx
