from ..._base.native cimport Plan
from ..call.arguments cimport Arguments
from .control_block cimport ControlBlock


cdef object disagreement(ControlBlock control, list processes, Arguments arguments,
                         const Plan* handshake, int peer)
