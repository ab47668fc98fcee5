from libc.stdint cimport int8_t, intptr_t, uint32_t, uint64_t
from libc.stdio cimport FILE


cdef extern from "<sys/socket.h>" nogil:
    struct sockaddr:
        pass
    struct sockaddr_storage:
        pass


cdef extern from "ucx_calls.h" namespace "sdmacoll::ucx" nogil:
    ctypedef int8_t Status

    enum:
        kApiMajor, kApiMinor, UCS_OK, UCS_INPROGRESS, UCS_ERR_NO_MEMORY, UCS_ERR_INVALID_PARAM
        UCS_ERR_MESSAGE_TRUNCATED, UCS_ERR_BUSY, UCS_ERR_CANCELED, UCS_ERR_ENDPOINT_TIMEOUT
        UCS_ERR_LAST
        UCS_THREAD_MODE_SERIALIZED, UCS_CONFIG_PRINT_CONFIG, UCP_FEATURE_TAG, UCP_FEATURE_RMA
        UCP_FEATURE_AMO32, UCP_FEATURE_AMO64, UCP_FEATURE_WAKEUP, UCP_FEATURE_STREAM
        UCP_FEATURE_AM
        UCP_PARAM_FIELD_FEATURES, UCP_PARAM_FIELD_MT_WORKERS_SHARED, UCP_ATTR_FIELD_MEMORY_TYPES
        UCP_WORKER_PARAM_FIELD_THREAD_MODE, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
        UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE, UCP_EP_PARAM_FIELD_ERR_HANDLER
        UCP_EP_PARAM_FIELD_SOCK_ADDR, UCP_EP_PARAM_FIELD_FLAGS, UCP_EP_PARAM_FIELD_CONN_REQUEST
        UCP_EP_PARAMS_FLAGS_CLIENT_SERVER, UCP_EP_CLOSE_FLAG_FORCE, UCP_ERR_HANDLING_MODE_NONE
        UCP_ERR_HANDLING_MODE_PEER, UCP_LISTENER_PARAM_FIELD_SOCK_ADDR
        UCP_LISTENER_PARAM_FIELD_CONN_HANDLER, UCP_LISTENER_ATTR_FIELD_SOCKADDR
        UCP_MEM_MAP_PARAM_FIELD_ADDRESS, UCP_MEM_MAP_PARAM_FIELD_LENGTH
        UCP_MEM_MAP_PARAM_FIELD_FLAGS, UCP_MEM_MAP_ALLOCATE, UCP_MEM_ATTR_FIELD_ADDRESS
        UCP_OP_ATTR_FIELD_DATATYPE, UCP_OP_ATTR_FIELD_FLAGS, UCP_OP_ATTR_FIELD_REPLY_BUFFER
        UCP_DATATYPE_SHIFT, UCP_ATOMIC_OP_ADD, UCP_ATOMIC_OP_SWAP, UCP_ATOMIC_OP_CSWAP
        UCP_ATOMIC_OP_AND, UCP_ATOMIC_OP_OR, UCP_ATOMIC_OP_XOR, UCS_MEMORY_TYPE_HOST
        UCS_MEMORY_TYPE_CUDA, UCS_MEMORY_TYPE_CUDA_MANAGED, UCS_MEMORY_TYPE_ROCM
        UCS_MEMORY_TYPE_ROCM_MANAGED
        UCP_STREAM_RECV_FLAG_WAITALL

    ctypedef struct SocketAddress:
        const sockaddr* addr
        unsigned addrlen

    ctypedef struct ErrorHandler:
        void (*cb)(void*, void*, Status) noexcept nogil
        void* arg

    ctypedef struct ConnectionHandler:
        void (*cb)(void*, void*) noexcept nogil
        void* arg

    ctypedef struct ContextParams:
        uint64_t field_mask, features
        int mt_workers_shared

    ctypedef struct ContextAttr:
        uint64_t field_mask, memory_types

    ctypedef struct WorkerParams:
        uint64_t field_mask
        int thread_mode

    ctypedef struct EndpointParams:
        uint64_t field_mask
        const void* address
        int err_mode
        ErrorHandler err_handler
        unsigned flags
        SocketAddress sockaddr
        void* conn_request

    ctypedef struct ListenerParams:
        uint64_t field_mask
        SocketAddress sockaddr
        ConnectionHandler conn_handler

    ctypedef struct ListenerAttr:
        uint64_t field_mask
        sockaddr_storage sockaddr

    ctypedef struct MemoryParams:
        uint64_t field_mask
        void* address
        size_t length
        unsigned flags

    ctypedef struct MemoryAttr:
        uint64_t field_mask
        void* address

    ctypedef struct RequestParams:
        uint32_t op_attr_mask, flags
        uint64_t datatype
        void* reply_buffer

    ctypedef struct TagInfo:
        size_t length

    cppclass Calls:
        const char* bind(void* library)
        const char* ucs_status_string(Status)
        void ucp_get_version(unsigned*, unsigned*, unsigned*)
        Status ucp_config_read(const char*, const char*, void**)
        Status ucp_config_modify(void*, const char*, const char*)
        void ucp_config_print(const void*, FILE*, const char*, int)
        void ucp_config_release(void*)
        Status ucp_init_version(unsigned, unsigned, const ContextParams*, const void*, void**)
        Status ucp_context_query(void*, ContextAttr*)
        void ucp_context_print_info(void*, FILE*)
        void ucp_cleanup(void*)
        Status ucp_worker_create(void*, const WorkerParams*, void**)
        void ucp_worker_destroy(void*)
        void ucp_worker_print_info(void*, FILE*)
        Status ucp_worker_get_address(void*, void**, size_t*)
        void ucp_worker_release_address(void*, void*)
        unsigned ucp_worker_progress(void*)
        Status ucp_worker_get_efd(void*, int*)
        Status ucp_worker_arm(void*)
        Status ucp_worker_signal(void*)
        Status ucp_worker_fence(void*)
        void* ucp_worker_flush_nbx(void*, const RequestParams*)
        Status ucp_listener_create(void*, const ListenerParams*, void**)
        Status ucp_listener_query(void*, ListenerAttr*)
        Status ucp_listener_reject(void*, void*)
        void ucp_listener_destroy(void*)
        Status ucp_ep_create(void*, const EndpointParams*, void**)
        void* ucp_ep_flush_nbx(void*, const RequestParams*)
        void* ucp_ep_close_nbx(void*, const RequestParams*)
        Status ucp_mem_map(void*, const MemoryParams*, void**)
        Status ucp_mem_query(void*, MemoryAttr*)
        Status ucp_mem_unmap(void*, void*)
        Status ucp_rkey_pack(void*, void*, void**, size_t*)
        void ucp_rkey_buffer_release(void*)
        Status ucp_ep_rkey_unpack(void*, const void*, void**)
        Status ucp_rkey_ptr(void*, uint64_t, void**)
        void ucp_rkey_destroy(void*)
        void* ucp_put_nbx(void*, const void*, size_t, uint64_t, void*, const RequestParams*)
        void* ucp_get_nbx(void*, void*, size_t, uint64_t, void*, const RequestParams*)
        void* ucp_atomic_op_nbx(
            void*, int, const void*, size_t, uint64_t, void*, const RequestParams*)
        void* ucp_tag_send_nbx(void*, const void*, size_t, uint64_t, const RequestParams*)
        void* ucp_tag_send_sync_nbx(void*, const void*, size_t, uint64_t, const RequestParams*)
        void* ucp_tag_probe_nb(void*, uint64_t, uint64_t, int, TagInfo*)
        void* ucp_tag_msg_recv_nbx(void*, void*, size_t, void*, const RequestParams*)
        void* ucp_stream_send_nbx(void*, const void*, size_t, const RequestParams*)
        void* ucp_stream_recv_nbx(void*, void*, size_t, size_t*, const RequestParams*)
        Status ucp_request_check_status(void*)
        void ucp_request_free(void*)

    const RequestParams kPlain
    bint is_request(const void* outcome)


cdef Calls* calls() except NULL
cdef int check(int status, str action) except -1


cdef inline Status settle(Calls* ucp, void* outcome) noexcept nogil:
    """The status of what an operation returned. Unless it is UCS_INPROGRESS, do not ask again."""
    if not is_request(outcome):
        return <Status><intptr_t>outcome
    cdef Status status = ucp.ucp_request_check_status(outcome)
    if status != UCS_INPROGRESS:
        ucp.ucp_request_free(outcome)
    return status
