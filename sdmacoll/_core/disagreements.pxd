from .._base.native cimport Plan
from .board cimport Board
from .planner cimport Call


cdef object disagreement(Board board, list processes, const Call* call, const Plan* opening,
                         int peer)
