from .._base.native cimport u32, u64
from .._memory.arenas cimport Arenas
from .._transport.contract cimport Abilities
from .board cimport Board, Places
from .buffers cimport Buffer
from .executor cimport Executor
from .planner cimport Call, Route


cdef class CollectiveExecutor(Executor):
    cdef Board board
    cdef Abilities can
    cdef Arenas heap
    cdef list heaps
    cdef u32 unchecked
    cdef bint opening

    cdef int run(self, const Call* call, Buffer send, Buffer recv) except -1
    cdef int open(self, const Call* call, u32 offer, u32 layout, Places places) except -1
    cdef int refuse_header(self, const Call* call, int peer) except -1
    cdef int bind(self, const Call* call, Route route) except -1
    cdef int bind_region(self, int peer, int region, u64 place, bint mapped) except -1
    cdef int check_grants(self) except -1
