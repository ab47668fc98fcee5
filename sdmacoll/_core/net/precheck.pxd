cimport cython
from libcpp.vector cimport vector

from ..._base.native cimport u64
from ..call.arguments cimport Arguments
from ..call.operation cimport Call


cdef struct Claim:
    u64 nbytes, signature


@cython.final
cdef class Precheck:
    cdef Call call
    cdef vector[Claim] claims, heard  # what we send to each rank, and each to us

    cdef bint prepare(self, const Call* call) noexcept nogil
    cdef int dissenter(self, Arguments arguments) noexcept nogil
