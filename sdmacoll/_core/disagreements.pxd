from .._base.native cimport Plan, u64
from .arguments cimport Arguments
from .board cimport Board


cdef object disagreement(Board board, list processes, Arguments arguments, const Plan* opening,
                         int peer)
cdef str signature_mismatch(list processes, dict fingerprint, Arguments arguments, int peer,
                            u64 theirs)
