from .._base.native cimport u64
from .arguments cimport Arguments
from .planner cimport Operation


cdef object entry_of(Arguments arguments, u64 sequence, bint blocks)
cdef object hand_to(mpi, Arguments arguments)
cdef tuple messages_for_mpi(Arguments arguments, Operation operation, sendbuf, recvbuf, int root,
                            op, counts, bint blocks)
