cimport cython
from libcpp.vector cimport vector

from .._base.native cimport u64
from .buffers cimport Buffer, drop
from .planner cimport Call, Operation


@cython.final
cdef class Arguments:
    cdef Call call
    cdef Buffer send, recv
    cdef vector[u64] counts, offsets, send_counts, send_offsets

    cdef int read(self, Operation operation, sendbuf, recvbuf, int root, op=*,
                  counts=*) except -1
    cdef int move_to_host(self) except -1
    cdef inline int take_root(self, int root) except -1
    cdef inline int take_bcast(self, buf, int root) except -1
    cdef inline int take_allgather(self, sendbuf, recvbuf) except -1
    cdef int take_allgatherv(self, sendbuf, recvbuf) except -1
    cdef inline int take_own_block(self, sendbuf, bint in_place) except -1
    cdef inline int keep_apart(self, sendbuf) except -1
    cdef int take_personal(self, sendbuf, recvbuf, int root) except -1
    cdef inline int take_equal_blocks(self, sendbuf, recvbuf, bint in_place) except -1
    cdef int take_unequal_blocks(self, sendbuf, recvbuf, bint in_place) except -1
    cdef int take_reduction(self, sendbuf, recvbuf, int root, op, counts) except -1
    cdef int take_shares(self, counts, str role) except -1


cdef bint is_in_place(message) except -1
cdef Arguments new_arguments(int rank, int size, order)


cdef inline void drop_buffers(Arguments arguments) noexcept:
    drop(arguments.send)
    drop(arguments.recv)


cdef inline Buffer main_buffer(Arguments arguments):
    """The one that says where a call is made: it receives, unless the rank only sends."""
    return arguments.send if arguments.recv.owner is None else arguments.recv
