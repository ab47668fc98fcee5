# The `nogil` methods check nothing: the object is open, and the caller holds the worker's lock.
# Those that return `void*` start an operation, whose outcome `abi.settle` reads.

from libc.stdint cimport uint64_t
from libcpp.mutex cimport mutex
from libcpp.vector cimport vector

from .abi cimport Calls, EndpointParams, Status
from .context cimport Context


cdef class Worker:
    cdef Calls* ucp
    cdef void* handle
    cdef mutex lock  # its holder never waits for the GIL
    cdef Context context
    cdef set dependants  # listeners and endpoints

    cdef int acquire(self) except -1
    cdef unsigned progress(self) noexcept nogil
    cdef Status arm(self) noexcept nogil  # UCS_ERR_BUSY: progress again before sleeping
    cdef Status signal(self) noexcept nogil  # needs no lock
    cdef Status fence(self) noexcept nogil  # may block until the targets progress
    cdef void* flush(self) noexcept nogil


cdef class Endpoint:
    cdef Worker worker
    cdef void* handle
    cdef bint detects_failure
    cdef readonly Status status  # written by the error handler, inside progress
    cdef set keys

    cdef int create(self, Worker worker, EndpointParams* params, bint detects_failure) except -1
    cdef void* flush(self) noexcept nogil
    cdef void* start_close(self, bint force) except? NULL  # takes the lock itself


cdef class Listener:
    cdef Worker worker
    cdef void* handle
    cdef vector[void*] requests
    cdef readonly int port


cdef class RemoteKey:
    cdef Endpoint endpoint
    cdef Calls* ucp
    cdef void* handle

    cdef void* put(self, const void* source, size_t nbytes, uint64_t address) noexcept nogil
    cdef void* get(self, void* target, size_t nbytes, uint64_t address) noexcept nogil
    # `old` is NULL for no fetch. For UCP_ATOMIC_OP_CSWAP, `operand` is the expected value, and
    # `old` holds the desired one going in. Both stay valid until the operation has settled.
    cdef void* atomic(
        self, int operation, const void* operand, size_t width, uint64_t address, void* old
    ) noexcept nogil
    cdef void* pointer(self, uint64_t address) noexcept nogil  # NULL unless it is mapped here
