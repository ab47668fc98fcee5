"""Workers, and what belongs to one: endpoints, listeners and remote keys."""

from . cimport abi
from .abi cimport check, kPlain
from .context cimport Printout

import socket
import struct


cdef class Worker:
    def __init__(self, Context context not None):
        cdef abi.WorkerParams params
        params.field_mask = abi.UCP_WORKER_PARAM_FIELD_THREAD_MODE
        params.thread_mode = abi.UCS_THREAD_MODE_SERIALIZED
        self.ucp, self.context, self.dependants = context.ucp, context, set()
        check(self.ucp.ucp_worker_create(context.opened(), &params, &self.handle), "make a worker")
        context.dependants.add(self)

    cdef int acquire(self) except -1:
        """Take the lock, with the GIL held. Nothing that can run Python may follow under it."""
        if self.handle == NULL:
            raise ValueError("the UCX worker is closed")
        self.lock.lock()
        return 0

    cdef unsigned progress(self) noexcept nogil:
        return self.ucp.ucp_worker_progress(self.handle)

    cdef Status arm(self) noexcept nogil:
        return self.ucp.ucp_worker_arm(self.handle)

    cdef Status signal(self) noexcept nogil:
        return self.ucp.ucp_worker_signal(self.handle)

    cdef Status fence(self) noexcept nogil:
        return self.ucp.ucp_worker_fence(self.handle)

    cdef void* flush(self) noexcept nogil:
        return self.ucp.ucp_worker_flush_nbx(self.handle, &kPlain)

    def fileno(self):
        cdef int descriptor = -1
        self.acquire()
        cdef Status status = self.ucp.ucp_worker_get_efd(self.handle, &descriptor)
        self.lock.unlock()
        check(status, "give a wake-up descriptor")
        return descriptor

    def pointer(self):
        return <size_t>self.handle

    def info(self):
        cdef Printout text = Printout()
        self.acquire()
        self.ucp.ucp_worker_print_info(self.handle, text.file)
        self.lock.unlock()
        return text.finish()

    def address(self):
        cdef void* packed = NULL
        cdef size_t length = 0
        self.acquire()
        cdef Status status = self.ucp.ucp_worker_get_address(self.handle, &packed, &length)
        self.lock.unlock()
        check(status, "give a worker's address")
        try:
            return (<char*>packed)[:length]
        finally:
            self.ucp.ucp_worker_release_address(self.handle, packed)

    def connect(self, bytes address not None, bint detects_failure):
        cdef abi.EndpointParams params
        params.field_mask = abi.UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
        params.address = <const char*>address
        cdef Endpoint endpoint = Endpoint()
        endpoint.create(self, &params, detects_failure)
        return endpoint

    def dial(self, ip, port):
        cdef bytes packed = socket_address(ip, port)
        cdef abi.EndpointParams params
        params.field_mask = abi.UCP_EP_PARAM_FIELD_SOCK_ADDR | abi.UCP_EP_PARAM_FIELD_FLAGS
        params.flags = abi.UCP_EP_PARAMS_FLAGS_CLIENT_SERVER
        params.sockaddr.addr = <const abi.sockaddr*><const char*>packed
        params.sockaddr.addrlen = len(packed)
        cdef Endpoint endpoint = Endpoint()
        endpoint.create(self, &params, True)
        return endpoint

    def close(self):
        cdef void* outcome
        if self.handle == NULL:
            return
        # Error handlers point into the endpoints, so those outlive the worker.
        dependants = list(self.dependants)
        for dependant in dependants:
            if isinstance(dependant, Listener):
                dependant.close()
                continue
            outcome = (<Endpoint>dependant).start_close(True)
            if abi.is_request(outcome):
                self.ucp.ucp_request_free(outcome)
        while self.progress():
            pass
        self.ucp.ucp_worker_destroy(self.handle)
        self.handle = NULL
        self.context.dependants.discard(self)


cdef bytes socket_address(ip, port):
    if ":" not in ip:
        head = struct.pack("H", socket.AF_INET) + struct.pack("!H", port)
        return head + socket.inet_pton(socket.AF_INET, ip) + bytes(8)
    ip, _, interface = ip.partition("%")
    head = struct.pack("H", socket.AF_INET6) + struct.pack("!HI", port, 0)
    scope = socket.if_nametoindex(interface) if interface else 0
    return head + socket.inet_pton(socket.AF_INET6, ip) + struct.pack("I", scope)


cdef void record_failure(void* target, void* _endpoint, Status status) noexcept nogil:
    (<Status*>target)[0] = status


cdef class Endpoint:
    cdef int create(self, Worker worker, EndpointParams* params, bint detects_failure) except -1:
        self.worker, self.detects_failure, self.keys = worker, detects_failure, set()
        params.field_mask |= (
            abi.UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | abi.UCP_EP_PARAM_FIELD_ERR_HANDLER)
        params.err_mode = (
            abi.UCP_ERR_HANDLING_MODE_PEER if detects_failure else abi.UCP_ERR_HANDLING_MODE_NONE)
        params.err_handler.cb, params.err_handler.arg = record_failure, &self.status
        worker.acquire()
        cdef Status status = worker.ucp.ucp_ep_create(worker.handle, params, &self.handle)
        worker.lock.unlock()
        check(status, "make an endpoint")
        worker.dependants.add(self)
        return 0

    def pointer(self):
        return <size_t>self.handle

    cdef void* flush(self) noexcept nogil:
        return self.worker.ucp.ucp_ep_flush_nbx(self.handle, &kPlain)

    cdef void* start_close(self, bint force) except? NULL:
        cdef abi.RequestParams params = kPlain
        if self.handle == NULL:
            return NULL
        for key in list(self.keys):
            key.close()
        if force and self.detects_failure:  # UCX forces no other kind
            params.op_attr_mask = abi.UCP_OP_ATTR_FIELD_FLAGS
            params.flags = abi.UCP_EP_CLOSE_FLAG_FORCE
        self.worker.acquire()
        cdef void* outcome = self.worker.ucp.ucp_ep_close_nbx(self.handle, &params)
        self.handle = NULL
        self.worker.lock.unlock()
        self.worker.dependants.discard(self)
        return outcome


cdef void queue_request(void* request, void* requests) noexcept nogil:
    (<vector[void*]*>requests).push_back(request)


cdef class Listener:
    def __init__(self, Worker worker not None, ip, port):
        cdef bytes packed = socket_address(ip, port)
        cdef abi.ListenerParams params
        cdef abi.ListenerAttr found
        params.field_mask = (
            abi.UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | abi.UCP_LISTENER_PARAM_FIELD_CONN_HANDLER)
        params.sockaddr.addr = <const abi.sockaddr*><const char*>packed
        params.sockaddr.addrlen = len(packed)
        params.conn_handler.cb, params.conn_handler.arg = queue_request, &self.requests
        found.field_mask = abi.UCP_LISTENER_ATTR_FIELD_SOCKADDR
        self.worker = worker
        worker.acquire()
        cdef Status status = worker.ucp.ucp_listener_create(worker.handle, &params, &self.handle)
        if status == abi.UCS_OK:
            worker.ucp.ucp_listener_query(self.handle, &found)
        worker.lock.unlock()
        check(status, f"listen on {ip} port {port}")
        worker.dependants.add(self)
        self.port = int.from_bytes((<char*>&found.sockaddr)[2:4], "big")

    def accept(self):
        cdef abi.EndpointParams params
        params.field_mask = abi.UCP_EP_PARAM_FIELD_CONN_REQUEST
        params.conn_request = NULL
        self.worker.acquire()
        if not self.requests.empty():
            params.conn_request = self.requests.front()
            self.requests.erase(self.requests.begin())
        self.worker.lock.unlock()
        if params.conn_request == NULL:
            return None
        cdef Endpoint endpoint = Endpoint()
        endpoint.create(self.worker, &params, True)
        return endpoint

    def close(self):
        cdef size_t index
        if self.handle == NULL:
            return
        self.worker.acquire()
        for index in range(self.requests.size()):
            self.worker.ucp.ucp_listener_reject(self.handle, self.requests[index])
        self.requests.clear()
        self.worker.ucp.ucp_listener_destroy(self.handle)
        self.handle = NULL
        self.worker.lock.unlock()
        self.worker.dependants.discard(self)


cdef class RemoteKey:
    def __init__(self, Endpoint endpoint not None, bytes packed not None):
        cdef const char* start = packed
        if endpoint.handle == NULL:
            raise ValueError("the UCX endpoint is closed")
        self.endpoint, self.ucp = endpoint, endpoint.worker.ucp
        endpoint.worker.acquire()
        cdef Status status = self.ucp.ucp_ep_rkey_unpack(endpoint.handle, start, &self.handle)
        endpoint.worker.lock.unlock()
        check(status, "unpack a remote key")
        endpoint.keys.add(self)

    cdef void* put(self, const void* source, size_t nbytes, uint64_t address) noexcept nogil:
        return self.ucp.ucp_put_nbx(
            self.endpoint.handle, source, nbytes, address, self.handle, &kPlain)

    cdef void* get(self, void* target, size_t nbytes, uint64_t address) noexcept nogil:
        return self.ucp.ucp_get_nbx(
            self.endpoint.handle, target, nbytes, address, self.handle, &kPlain)

    cdef void* atomic(
        self, int operation, const void* operand, size_t width, uint64_t address, void* old
    ) noexcept nogil:
        cdef abi.RequestParams params = kPlain
        params.op_attr_mask = abi.UCP_OP_ATTR_FIELD_DATATYPE
        params.datatype = width << abi.UCP_DATATYPE_SHIFT
        if old != NULL:
            params.op_attr_mask |= abi.UCP_OP_ATTR_FIELD_REPLY_BUFFER
            params.reply_buffer = old
        return self.ucp.ucp_atomic_op_nbx(
            self.endpoint.handle, operation, operand, 1, address, self.handle, &params)

    cdef void* pointer(self, uint64_t address) noexcept nogil:
        cdef void* mapped = NULL
        cdef Status status = self.ucp.ucp_rkey_ptr(self.handle, address, &mapped)
        return mapped if status == abi.UCS_OK else NULL

    def close(self):
        if self.handle != NULL:
            self.endpoint.worker.acquire()
            self.ucp.ucp_rkey_destroy(self.handle)
            self.handle = NULL
            self.endpoint.worker.lock.unlock()
            self.endpoint.keys.discard(self)
