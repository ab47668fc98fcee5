cimport cython
cimport numpy as cnp

from ...._base.native cimport u64
from ...call.operation cimport Operation
from ..calls cimport Calls
from .slots cimport Failure, Head


# In the order of LABELS in explain.py.
cdef enum Name:
    OBJECT_BCAST = 1
    OBJECT_GATHER
    OBJECT_SCATTER
    OBJECT_ALLGATHER
    OBJECT_ALLTOALL
    OBJECT_REDUCE
    OBJECT_ALLREDUCE
    OBJECT_SCAN
    OBJECT_EXSCAN
    NAMES


@cython.final
cdef class Exchange:
    cdef Calls calls
    cdef object comm
    cdef Name name
    cdef int rank, size, op
    cdef object label
    cdef u64 slot_bytes
    cdef cnp.ndarray sent, received  # slots
    cdef Failure failure             # the first, unless this rank has one of its own

    cdef int open(self, Operation operation, int root) except -1
    cdef int go_on(self, Operation operation, sendbuf, recvbuf, int root, op=*) except -1
    cdef int give_up(self, error) except -1
    cdef object finish(self, result)
    cdef object fail(self, error, str doing)
    cdef list put(self, obj, int index)
    cdef object take(self, const Head* head, list pieces, bint copies)
    cdef object mover_of_pieces(self, int peer, bint sends)
    cdef int send_pieces(self, list pieces, int peer) except -1
    cdef list pieces_from(self, const Head* head, int peer)
    cdef list broadcast_pieces(self, const Head* head, list pieces, int root)
    cdef int send(self, obj, int peer) except -1
    cdef object receive(self, int peer)
    cdef object copy_of(self, obj)


cdef Exchange begin(comm, Calls calls, Name name, int op=*)


cdef inline Head* sent_slot(Exchange exchange, int index) noexcept:
    return <Head*>(<char*>cnp.PyArray_DATA(exchange.sent) + index * exchange.slot_bytes)


cdef inline Head* received_slot(Exchange exchange, int index) noexcept:
    return <Head*>(<char*>cnp.PyArray_DATA(exchange.received) + index * exchange.slot_bytes)
