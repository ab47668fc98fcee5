from libcpp.vector cimport vector

from ..._base.native cimport Cursor, Plan, Step, kOwnEngine
from ..._transport.contract cimport BLOCKED, Progress
from .team cimport Team
from .wait cimport Stall


cdef enum:
    GIL_FREE_BYTES = 64 << 10  # smaller copies end sooner than another thread could use the GIL


cdef class TeamStall(Stall):
    cdef readonly Team team

    cdef str doing(self)
    cdef list lacking(self)
    cdef str whereabouts(self, int peer)
    cdef str waiting_for(self, list peers)
    cdef object trouble(self)


cdef class Executor(TeamStall):
    cdef Plan plan
    cdef Cursor cursor
    cdef vector[Step] steps

    cdef int reserve(self, size_t steps) except -1
    cdef int execute(self) except -1
    cdef object fault_error(self)
    cdef void find_lacking(self, vector[int]& ranks) noexcept nogil


cdef inline void rewind(Executor executor) noexcept nogil:
    executor.cursor.round = executor.cursor.index = executor.cursor.partial = 0


cdef inline Progress advance_plan(Executor executor) noexcept nogil:
    """If the plan is blocked, `need` and `bell` say on what."""
    cdef Progress progress = executor.team.transport.advance(&executor.plan, &executor.cursor)
    if progress == BLOCKED:
        executor.need = executor.cursor.need
        if executor.cursor.needed_from == kOwnEngine:
            executor.bell = executor.team.transport.engine_bell
        else:
            executor.bell = executor.team.bell_of(executor.cursor.needed_from)
    return progress
