from libcpp.vector cimport vector

from .._base.native cimport Cursor, Plan, Step
from .team cimport Team
from .wait cimport Stall


cdef class TeamStall(Stall):
    cdef readonly Team team

    cdef str doing(self)
    cdef list lacking(self)
    cdef str whereabouts(self, int peer)


cdef class Executor(TeamStall):
    cdef Plan plan
    cdef Cursor cursor
    cdef vector[Step] steps

    cdef int reserve(self, size_t steps) except -1
    cdef int execute(self) except -1
