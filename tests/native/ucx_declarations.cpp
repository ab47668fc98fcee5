// Compiles only if ucx_calls.h agrees with UCX's real headers.
#include <ucp/api/ucp.h>

#include <cstddef>
#include <type_traits>

#include "ucx_calls.h"

namespace ours = sdmacoll::ucx;

#define SAME_VALUE(name, value) static_assert(static_cast<long>(::name) == value, #name);
SDMACOLL_UCX_CONSTANTS(SAME_VALUE)

// The real structure for each of ours that a function takes. Any other pointer is opaque to us.
template <class Ours, class Real>
constexpr bool kStandsFor = std::is_same_v<Ours, Real> || std::is_void_v<Ours>;
template <class Ours, class Real>
constexpr bool kStandsFor<Ours*, Real*> = kStandsFor<Ours, Real>;

#define STRUCTURE(Ours, Real) \
  template <>                 \
  constexpr bool kStandsFor<ours::Ours, Real> = true;
#define FIELD(Ours, Real, name)                                       \
  static_assert(offsetof(ours::Ours, name) == offsetof(Real, name) && \
                sizeof(ours::Ours::name) == sizeof(Real::name));

// clang-format off
STRUCTURE(SocketAddress, ucs_sock_addr_t)
FIELD(SocketAddress, ucs_sock_addr_t, addr)
FIELD(SocketAddress, ucs_sock_addr_t, addrlen)
STRUCTURE(ErrorHandler, ucp_err_handler_t)
FIELD(ErrorHandler, ucp_err_handler_t, cb)
FIELD(ErrorHandler, ucp_err_handler_t, arg)
STRUCTURE(ConnectionHandler, ucp_listener_conn_handler_t)
FIELD(ConnectionHandler, ucp_listener_conn_handler_t, cb)
FIELD(ConnectionHandler, ucp_listener_conn_handler_t, arg)
STRUCTURE(ContextParams, ucp_params_t)
FIELD(ContextParams, ucp_params_t, field_mask)
FIELD(ContextParams, ucp_params_t, features)
FIELD(ContextParams, ucp_params_t, mt_workers_shared)
STRUCTURE(ContextAttr, ucp_context_attr_t)
FIELD(ContextAttr, ucp_context_attr_t, field_mask)
FIELD(ContextAttr, ucp_context_attr_t, memory_types)
STRUCTURE(WorkerParams, ucp_worker_params_t)
FIELD(WorkerParams, ucp_worker_params_t, field_mask)
FIELD(WorkerParams, ucp_worker_params_t, thread_mode)
STRUCTURE(EndpointParams, ucp_ep_params_t)
FIELD(EndpointParams, ucp_ep_params_t, field_mask)
FIELD(EndpointParams, ucp_ep_params_t, address)
FIELD(EndpointParams, ucp_ep_params_t, err_mode)
FIELD(EndpointParams, ucp_ep_params_t, err_handler)
FIELD(EndpointParams, ucp_ep_params_t, flags)
FIELD(EndpointParams, ucp_ep_params_t, sockaddr)
FIELD(EndpointParams, ucp_ep_params_t, conn_request)
STRUCTURE(ListenerParams, ucp_listener_params_t)
FIELD(ListenerParams, ucp_listener_params_t, field_mask)
FIELD(ListenerParams, ucp_listener_params_t, sockaddr)
FIELD(ListenerParams, ucp_listener_params_t, conn_handler)
STRUCTURE(ListenerAttr, ucp_listener_attr_t)
FIELD(ListenerAttr, ucp_listener_attr_t, field_mask)
FIELD(ListenerAttr, ucp_listener_attr_t, sockaddr)
STRUCTURE(MemoryParams, ucp_mem_map_params_t)
FIELD(MemoryParams, ucp_mem_map_params_t, field_mask)
FIELD(MemoryParams, ucp_mem_map_params_t, address)
FIELD(MemoryParams, ucp_mem_map_params_t, length)
FIELD(MemoryParams, ucp_mem_map_params_t, flags)
STRUCTURE(MemoryAttr, ucp_mem_attr_t)
FIELD(MemoryAttr, ucp_mem_attr_t, field_mask)
FIELD(MemoryAttr, ucp_mem_attr_t, address)
STRUCTURE(RequestParams, ucp_request_param_t)
FIELD(RequestParams, ucp_request_param_t, op_attr_mask)
FIELD(RequestParams, ucp_request_param_t, flags)
FIELD(RequestParams, ucp_request_param_t, datatype)
FIELD(RequestParams, ucp_request_param_t, reply_buffer)
STRUCTURE(HandlerParams, ucp_am_handler_param_t)
FIELD(HandlerParams, ucp_am_handler_param_t, field_mask)
FIELD(HandlerParams, ucp_am_handler_param_t, id)
FIELD(HandlerParams, ucp_am_handler_param_t, flags)
FIELD(HandlerParams, ucp_am_handler_param_t, cb)
FIELD(HandlerParams, ucp_am_handler_param_t, arg)
STRUCTURE(TagInfo, ucp_tag_recv_info_t)
FIELD(TagInfo, ucp_tag_recv_info_t, sender_tag)
FIELD(TagInfo, ucp_tag_recv_info_t, length)
// clang-format on
static_assert(sizeof(ours::RequestParams) >= sizeof(ucp_request_param_t));

template <class Ours, class Real>
constexpr bool passes_as() {
  if constexpr (std::is_void_v<Ours> || std::is_void_v<Real>) {
    return std::is_same_v<Ours, Real>;
  } else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Real>) {
    return kStandsFor<std::remove_cv_t<std::remove_pointer_t<Ours>>,
                      std::remove_cv_t<std::remove_pointer_t<Real>>>;
  } else {
    return std::is_same_v<Ours, Real> ||
           (std::is_integral_v<Ours> && std::is_enum_v<Real> && sizeof(Ours) == sizeof(Real));
  }
}

template <class A, class... As, class B, class... Bs>
constexpr bool same_signature(A (*)(As...), B (*)(Bs...)) {
  return passes_as<A, B>() && (passes_as<As, Bs>() && ...);
}

#define SAME_SIGNATURE(name, ...) \
  static_assert(same_signature(decltype(ours::Calls::name){}, decltype(&::name){}), #name);
SDMACOLL_UCX_CALLS(SAME_SIGNATURE)
static_assert(same_signature(decltype(ours::HandlerParams::cb){}, ucp_am_recv_callback_t{}));
static_assert(same_signature(decltype(ours::ErrorHandler::cb){}, ucp_err_handler_cb_t{}));
static_assert(same_signature(decltype(ours::ConnectionHandler::cb){},
                             ucp_listener_conn_callback_t{}));
