cimport cython
from libcpp.vector cimport vector

from .._base.native cimport Plan, Step, u32, u64
from .._memory.arenas cimport Arenas
from .._transport.contract cimport Abilities
from .board cimport Board
from .buffers cimport Buffer
from .executor cimport Executor
from .planner cimport Call, Route


cdef enum Phase:
    IDLE
    OPENING
    BODY


@cython.final
cdef class CollectiveExecutor(Executor):
    cdef Board board
    cdef Abilities can
    cdef Arenas heap
    cdef list heaps
    cdef u32 unchecked
    cdef Phase phase
    cdef u32 offer
    cdef Plan opening  # a kPost, then kAwaits
    cdef vector[Step] opening_steps

    cdef int run(self, const Call* call, Buffer send, Buffer recv) except -1
    cdef int abandon(self, error, Buffer send, Buffer recv) except -1
    cdef inline int await_headers(self, const Call* call, u32 layout) except -1
    cdef inline void copy_inline_blocks(self, char* recv) noexcept
    cdef int run_body(self, const Call* call, Route route, Buffer send, Buffer recv) except -1
    cdef int refuse_header(self, const Call* call, int peer) except -1
    cdef int bind(self, const Call* call, Route route) except -1
    cdef int bind_region(self, int peer, int region, u64 place, bint mapped) except -1
    cdef int check_grants(self) except -1
