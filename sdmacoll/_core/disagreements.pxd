from .._base.native cimport Plan
from .arguments cimport Arguments
from .board cimport Board


cdef object disagreement(Board board, list processes, Arguments arguments, const Plan* opening,
                         int peer)
