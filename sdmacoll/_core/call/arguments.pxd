cimport cython
from libcpp.vector cimport vector

from ..._base.native cimport u64
from .buffers cimport Buffer, drop
from .datatypes cimport Element
from .operation cimport Call, Operation


@cython.final
cdef class Arguments:
    cdef Call call
    cdef Buffer send, recv
    cdef vector[u64] counts, offsets, send_counts, send_offsets
    cdef u64 wanted          # the signature of the blocks that it receives
    cdef u64 usual           # the one that they have if peers' arrays are like this rank's
    cdef vector[int] turned  # the ranks whose blocks come in the other order
    cdef bint applies_ops      # a short reduction with a program's own op is ours
    cdef Element element       # of such a reduction
    cdef bint lacks_rows       # a Scatter(v) fills only a part of an array in Fortran order
    cdef bint has_other_shape  # than that array's rows, or order

    cdef int read(self, Operation operation, sendbuf, recvbuf, int root, op=*,
                  counts=*) except -1
    cdef bint accepts(self, int peer, u64 theirs) noexcept nogil
    cdef void shorten(self, int peer, u64 nbytes) noexcept nogil
    cdef int plan_turns(self) except -1
    cdef inline int match_ends(self, bint recv_leads, bint by_rows) except -1
    cdef inline int check_own_block(self) except -1
    cdef int take_roomy(self, recvbuf, int blocks, u64 nbytes) except -1
    cdef int move_to_host(self) except -1
    cdef inline int take_root(self, int root) except -1
    cdef inline int take_bcast(self, buf, int root) except -1
    cdef inline int take_allgather(self, sendbuf, recvbuf) except -1
    cdef int take_allgatherv(self, sendbuf, recvbuf) except -1
    cdef inline int take_own_block(self, bint in_place) except -1
    cdef inline int keep_apart(self) except -1
    cdef int take_personalized(self, sendbuf, recvbuf, int root, bint has_types) except -1
    cdef inline int take_equal_blocks(self, sendbuf, recvbuf, bint in_place) except -1
    cdef int take_unequal_blocks(self, sendbuf, recvbuf, bint in_place, bint has_types) except -1
    cdef int take_reduction(self, sendbuf, recvbuf, int root, op, counts) except -1
    cdef int takes_own_op(self, op, kind, Buffer source) except -1
    cdef int take_shares(self, counts, Buffer source) except -1


cdef Arguments new_arguments(int rank, int size, order, bint maps=*)


cdef inline void drop_buffers(Arguments arguments) noexcept:
    drop(arguments.send)
    drop(arguments.recv)


cdef inline int deliver_buffers(Arguments arguments) except -1:
    if arguments.lacks_rows or not arguments.turned.empty():
        arguments.plan_turns()
    return 0 if arguments.recv.copies is None else arguments.recv.deliver()


cdef inline Buffer main_buffer(Arguments arguments):
    """The one that says where a call is made: it receives, unless the rank only sends."""
    return arguments.send if arguments.recv.owner is None else arguments.recv
