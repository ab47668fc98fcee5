from ..._base.native cimport Plan
from ..call.arguments cimport Arguments
from .control_block cimport Board


cdef object disagreement(Board board, list processes, Arguments arguments, const Plan* opening,
                         int peer)
