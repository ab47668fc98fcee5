from ...call.arguments cimport Arguments
from ...call.operation cimport Call, Operation


cdef int assume_usual(Arguments arguments) except -1
cdef object hand_to(mpi, Arguments arguments)
cdef tuple messages_for_mpi(Arguments arguments, Operation operation, sendbuf, recvbuf, int root,
                            op, counts, bint blocks)
