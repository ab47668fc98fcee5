cimport cython
from libcpp.vector cimport vector

from .._base.native cimport u64


cdef struct Word:
    u64* for_host
    u64 for_kernels


@cython.final
cdef class Mark:
    cdef Word word
    cdef Marks home

    cpdef bint is_passed(self) noexcept


@cython.final
cdef class Marks:
    cdef object take_pinned
    cdef list pages
    cdef vector[Word] spare
    cdef dict held  # for each stream: marks, and the objects that wait for them

    cpdef Mark take(self)
    cpdef int keep(self, u64 stream, Mark mark, objects) except -1
    cpdef int reclaim(self) except -1
