cimport cython
cimport numpy as cnp
from libcpp.vector cimport vector

from ..._base.native cimport u64
from ..._transport.shm.typemap cimport Axis, Run, TypeMap


@cython.final
cdef class Element:
    cdef readonly object datatype
    cdef readonly long long size, extent
    cdef readonly bint is_dense  # n of them are n * size bytes, in memory order
    cdef long long lower, span   # of its bytes, from its start
    # Its bytes, as a typemap.Block has them.
    cdef long long shift
    cdef vector[Axis] axes
    cdef vector[Run] runs

    cdef void add_to(self, TypeMap typemap, u64 start, u64 count) noexcept


cpdef Element element_of(datatype)
cpdef int check_bounds(cnp.ndarray array, str role, Element element, long long offset,
                       u64 count) except -1
cdef TypeMap map_of_view(cnp.ndarray view)
