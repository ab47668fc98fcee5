from .._base.native cimport u64
from .arguments cimport Arguments
from .planner cimport Call, Operation


cdef object entry_of(Arguments arguments, u64 sequence, bint blocks)
cdef int take_heard(Arguments arguments, heard, entry, list processes) except -1
cdef int assume_usual(Arguments arguments) except -1
cdef bint mpi_can_reduce(const Call* call) noexcept
cdef object start_own_reduction(mpi, Arguments arguments)
cdef object hand_to(mpi, Arguments arguments)
cdef tuple messages_for_mpi(Arguments arguments, Operation operation, sendbuf, recvbuf, int root,
                            op, counts, bint blocks)
