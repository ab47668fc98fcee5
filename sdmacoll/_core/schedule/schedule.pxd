cimport cython
from libcpp.vector cimport vector

from ..._base.native cimport u64
from ..call.operation cimport Call
from .topology cimport Topology


cpdef enum:
    WORK_BYTES = 16 << 20  # on the host

cdef extern from "sdmacoll/launch.h" namespace "sdmacoll":
    const u64 kNoLanding


# What differs between the host and GPUs.
cdef struct Limits:
    u64 work_bytes
    u64 shortest_piece, longest_piece
    u64 shortest_step  # of a pipeline
    bint uses_all_rails  # even for less than a step
    bint transposes    # short Alltoalls
    int group_size     # of the tree within a machine, or 0 for none


cpdef enum Area:
    INPUT
    OUTPUT
    WORK
    KEPT  # holds the result of an in-place Reduce_scatter until the input is used up


cpdef enum Act:
    SEND
    RECEIVE
    COPY     # from the operand before it
    LOCAL_REDUCE     # the operands before it; `nbytes` counts elements
    OPERAND


cdef struct Spot:
    Area area
    u64 offset


cdef struct Move:
    Act act
    int peer
    Spot spot
    u64 nbytes
    bint from_partials
    bint to_partials
    # These let a GPU skip a copy. A receive is an operand if only the next round's reduction reads
    # it. A landing is the same at both ends of a message to OUTPUT within a machine. It differs
    # from the receive's offset by one amount in all that pair's messages.
    bint is_operand
    u64 landing  # or kNoLanding


cdef struct Piece:  # of a reduction
    u64 start
    u64 nbytes
    int rail
    int owner
    Spot sum     # of the partial values so far
    Spot result


cdef enum Algorithm:  # each has its file
    BINOMIAL_TREE
    DIRECT_REDUCTION
    NODE_AWARE_ALLTOALL
    PAIRWISE_EXCHANGE
    PIPELINED_BROADCAST
    RECURSIVE_DOUBLING
    TREE_REDUCTION


@cython.final
cdef class Schedule:
    cdef Topology topology
    cdef public Limits limits
    cdef vector[int] machine_of, local_rank_of, members, starts
    cdef vector[u64] places  # of the members' blocks in an aggregate

    cdef const Call* call
    cdef Algorithm algorithm
    cdef readonly u64 rounds
    cdef readonly bint hears_all  # no rank finishes it unless all have made the same call
    cdef readonly u64 kept_bytes
    cdef int machine, local_rank, stages, depth, rails, group_size
    cdef bint exchanges, is_chain
    cdef u64 piece, pieces, steps, stride
    cdef u64 width, partial_width, slot
    cdef vector[Move] moves

    cdef void begin(self, const Call* call) noexcept nogil
    cdef void begin_pairwise(self, const Call* call) noexcept nogil
    cdef void plan_round(self, u64 round) noexcept nogil
    cdef void plan_pipeline(self, u64 round) noexcept nogil
