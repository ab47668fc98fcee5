cimport cython

from ..._base.native cimport u64
from ..._gpu.device cimport Device
from ..._gpu.marks cimport Mark, Marks


@cython.final
cdef class Order:
    cdef readonly bint is_callers
    cdef public bint is_foreign  # an array's library may reuse its memory out of this order
    cdef object callers            # keeps its handle valid
    cdef object timeout, gpu
    cdef u64 handle
    cdef bint has_handle
    cdef int captures  # whether the caller's stream is being captured, or -1 until that is known

    cdef u64 resolve(self) except? 0
    cpdef bint is_capturing(self) except -1
    cdef int follow(self, gpu, u64 producer) except -1


@cython.final
cdef class Sequence:
    cdef object gpu
    cdef Device device
    cdef Marks marks
    cdef u64 events[2]  # outside a capture and in one: an event serves only where it was recorded
    cdef list last      # the Order in which each was last recorded
    cdef dict latest    # the last mark on each stream

    cdef int begin(self, Order order, bint captured) except -1
    cdef int end(self, Order order, bint captured) except -1
    cdef int keep(self, Order order, Mark mark, objects) except -1
    cdef int hold(self, Order order, objects) except -1
    cpdef bint is_busy(self) except -1
    cdef int finish(self) except -1
