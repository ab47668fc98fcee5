cimport cython
from libcpp.vector cimport vector

from ..._base.native cimport u64
from ..call.operation cimport Call


@cython.final
cdef class Precheck:
    cdef Call call
    cdef vector[u64] claims, heard  # the bytes that we send to each rank, and each to us

    cdef bint prepare(self, const Call* call) noexcept nogil
    cdef int dissenter(self, const Call* call) noexcept nogil
