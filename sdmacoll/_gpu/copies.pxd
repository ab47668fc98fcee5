cimport cython

from .._base.native cimport u64
from .device cimport Device
from .native cimport Strided


# `kernel` is 0 for a plain run of bytes, which the runtime copies.
cdef struct Copy:
    u64 kernel
    Strided strided


@cython.final
cdef class GpuCopy:
    cdef Copy copy
    cdef Device device
    cdef object owners


cdef int enqueue_copy(Device device, const Copy* copy, u64 stream) noexcept nogil


cdef inline Copy plain_copy(u64 target, u64 source, u64 nbytes) noexcept nogil:
    cdef Copy copy
    copy.kernel = copy.strided.packs = 0
    copy.strided.scattered, copy.strided.packed, copy.strided.units = target, source, nbytes
    return copy
