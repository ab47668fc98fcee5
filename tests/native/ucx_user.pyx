# distutils: language = c++
"""Uses the binding's one-sided calls as a transport does: through the .pxd, without the GIL."""

from libc.stdint cimport uint64_t

from sdmacoll._ucx cimport abi
from sdmacoll._ucx.worker cimport RemoteKey, Worker


cdef int finish(RemoteKey key, Worker target, void* outcome) noexcept nogil:
    cdef int status = abi.settle(key.ucp, outcome)
    while status == abi.UCS_INPROGRESS:
        key.endpoint.worker.progress()
        target.progress()
        status = abi.settle(key.ucp, outcome)
    return status


def copy(RemoteKey key, Worker target, data, uint64_t address, bint put):
    cdef void* start = <void*><size_t>data.ctypes.data
    cdef size_t nbytes = data.nbytes
    cdef void* outcome
    cdef int status
    with nogil:
        outcome = key.put(start, nbytes, address) if put else key.get(start, nbytes, address)
        status = finish(key, target, outcome)
        status |= finish(key, target, key.endpoint.flush())
        status |= finish(key, target, key.endpoint.worker.flush())
        status |= key.endpoint.worker.fence()
    return status


def atomic(
    RemoteKey key, Worker target, int operation, uint64_t operand, uint64_t reply, size_t width,
    uint64_t address, bint fetches
):
    cdef int status
    with nogil:
        status = finish(key, target, key.atomic(
            operation, &operand, width, address, &reply if fetches else NULL))
        status |= finish(key, target, key.endpoint.flush())
    return status, reply


def is_mapped(RemoteKey key, uint64_t address):
    return key.pointer(address) != NULL


def arm(Worker worker):
    while worker.progress() or worker.arm() == abi.UCS_ERR_BUSY:
        pass


def signal(Worker worker):
    return worker.signal()
