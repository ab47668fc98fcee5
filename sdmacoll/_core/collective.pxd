cimport cython
from libcpp.vector cimport vector

from .._base.native cimport Plan, Step, u32, u64
from .._transport.contract cimport Abilities
from .board cimport Board
from .turns cimport CollectiveLane, Outcome


@cython.final
cdef class CollectiveExecutor(CollectiveLane):
    cdef Board board
    cdef Abilities can
    cdef u32 unchecked

    # The current call.
    cdef u32 layout
    cdef Plan opening  # a kPost, then kAwaits
    cdef vector[Step] opening_steps
    cdef u32 awaited

    cdef inline Outcome await_headers(self) noexcept nogil
    cdef inline void copy_inline_blocks(self) noexcept nogil
    cdef Outcome begin_body(self) noexcept nogil
    cdef Outcome run_body(self) noexcept nogil
    cdef bint bind_region(self, int peer, int region, u64 place, bint mapped) noexcept nogil
