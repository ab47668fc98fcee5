from ..._base.native cimport u64
from ..._base.reduction cimport Reduction


cpdef enum Operation:
    BARRIER
    BCAST
    ALLGATHER
    ALLGATHERV
    # These move nothing. They check that all ranks are about to do the same thing through MPI.
    NEW_WINDOW
    NEW_COMMUNICATOR
    DEVICE_CALL
    MPI_REDUCTION
    GATHER
    SCATTER
    ALLTOALL
    GATHERV
    SCATTERV
    ALLTOALLV
    REDUCE
    ALLREDUCE
    REDUCE_SCATTER  # the block form too


cdef enum Trait:
    ROOTED = 1
    PERSONALIZED = 2        # a block has one sender and one receiver
    REDUCES = 4
    ONE_LAYOUT = 8      # all ranks' inputs must have it
    OWN_COUNTS = 16     # only the two ends of a block know its size
    COMMON_COUNTS = 32  # all ranks pass the same


# Where a call's arrays are. All ranks must agree.
cpdef enum MemoryType:
    ON_HOST
    ON_GPU
    ON_GPU_NONBLOCKING


cpdef enum Route:
    EAGER   # blocks are read from the headers
    PUSH    # senders write into receive buffers
    PULL    # receivers read from send buffers
    SPLIT   # the root pushes a share while the receivers pull the rest
    STAGED  # blocks pass through staging slots, in a pipeline


# Offsets are from the start of this rank's send or receive buffer.
#
# In Bcast and Allgather(v), each rank gets one block from every rank. Blocks may be empty.
#
# A personalized call's buffers do not overlap, but for an own block that is in place. In the
# v-forms only the two ends of a block know its size, so `total` is 0 and `largest` is this rank's
# own.
#
# A reduction's input is `total` bytes in the send buffer. If it is in place, the receive buffer
# starts at the same address, in Reduce_scatter too. Otherwise the two do not overlap.
cdef struct Call:
    Operation operation
    int rank
    int size
    int root
    u64 total           # bytes in all the blocks of one buffer
    u64 largest         # bytes in the largest block
    const u64* counts   # v-forms: bytes from each rank. Reduce_scatter: bytes for each rank
    const u64* offsets  # where each of those blocks is
    const u64* send_counts  # personalized v-forms: bytes for each rank
    const u64* send_offsets
    u64 signature       # of the blocks that it sends to peers, or else of those that it receives
    Reduction reduction     # in other calls, their label
    MemoryType memory_type
    bint packed         # the blocks are received end to end, in rank order
    bint in_place       # this rank's own block is where it belongs already


cdef inline Reduction label_of(label) noexcept:
    """A call of ours may be a step of another, such as one of objects. Its label, unless None, has
    that one's number in explain.LABELS, and above that byte the number of its op."""
    cdef int number = 0 if label is None else label
    return Reduction(number & 255, number >> 8)


cdef inline int traits_of(Operation operation) noexcept nogil:
    if operation == BCAST:
        return ROOTED
    elif operation == ALLGATHERV:
        return COMMON_COUNTS
    elif operation == MPI_REDUCTION:
        return ONE_LAYOUT
    elif operation in (GATHER, SCATTER):
        return PERSONALIZED | ROOTED
    elif operation == ALLTOALL:
        return PERSONALIZED
    elif operation in (GATHERV, SCATTERV):
        return PERSONALIZED | OWN_COUNTS | ROOTED
    elif operation == ALLTOALLV:
        return PERSONALIZED | OWN_COUNTS
    elif operation == REDUCE:
        return REDUCES | ONE_LAYOUT | ROOTED
    elif operation == ALLREDUCE:
        return REDUCES | ONE_LAYOUT
    elif operation == REDUCE_SCATTER:
        return REDUCES | ONE_LAYOUT | COMMON_COUNTS
    return 0


cdef inline bint has_root(Operation operation) noexcept nogil:
    return traits_of(operation) & ROOTED != 0


cdef inline bint is_personalized(Operation operation) noexcept nogil:
    return traits_of(operation) & PERSONALIZED != 0


cdef inline bint is_reduction(Operation operation) noexcept nogil:
    return traits_of(operation) & REDUCES != 0


cdef inline bint needs_one_layout(Operation operation) noexcept nogil:
    return traits_of(operation) & ONE_LAYOUT != 0


cdef inline bint has_own_counts(Operation operation) noexcept nogil:
    return traits_of(operation) & OWN_COUNTS != 0


cdef inline bint has_common_counts(Operation operation) noexcept nogil:
    return traits_of(operation) & COMMON_COUNTS != 0


cdef inline bint goes_to_all(Operation operation) noexcept nogil:
    """Whether each block goes to every rank as it is: Bcast, Allgather(v) and the empty calls."""
    return not traits_of(operation) & (PERSONALIZED | REDUCES)


cdef inline u64 block_bytes(const Call* call, int rank) noexcept nogil:
    if has_common_counts(call.operation):
        return call.counts[rank]
    return 0 if call.operation == BCAST and rank != call.root else call.largest


cdef inline u64 block_offset(const Call* call, int rank) noexcept nogil:
    if has_common_counts(call.operation):
        return call.offsets[rank]
    return 0 if call.operation == BCAST else rank * call.largest


# The blocks of a personalized call. They include the rank's own, even if that is in place.

cdef inline u64 sent_bytes(const Call* call, int peer) noexcept nogil:
    if has_own_counts(call.operation):
        return call.send_counts[peer]
    if call.operation == GATHER:
        return call.largest if peer == call.root else 0
    return call.largest if call.operation == ALLTOALL or call.rank == call.root else 0


cdef inline u64 sent_offset(const Call* call, int peer) noexcept nogil:
    if has_own_counts(call.operation):
        return call.send_offsets[peer]
    return 0 if call.operation == GATHER else peer * call.largest


cdef inline u64 received_bytes(const Call* call, int peer) noexcept nogil:
    if has_own_counts(call.operation):
        return call.counts[peer]
    if call.operation == SCATTER:
        return call.largest if peer == call.root else 0
    return call.largest if call.operation == ALLTOALL or call.rank == call.root else 0


cdef inline u64 received_offset(const Call* call, int peer) noexcept nogil:
    if has_own_counts(call.operation):
        return call.offsets[peer]
    return 0 if call.operation == SCATTER else peer * call.largest


cdef inline u64 bytes_from(const Call* call, int peer) noexcept nogil:
    """In any call but a reduction."""
    return received_bytes(call, peer) if is_personalized(call.operation) else block_bytes(call,
                                                                                          peer)


cdef inline bint sends_to(const Call* call, int peer) noexcept nogil:
    """In a call that moves blocks to or from a root. In any other, False."""
    if peer == call.rank or not has_root(call.operation) or is_reduction(call.operation):
        return False
    return call.rank == call.root if call.operation == BCAST else sent_bytes(call, peer) != 0


cdef inline bint allows_room(const Call* call) noexcept nogil:
    """Whether a receiver may expect more than its sender has. A GPU's program is fixed by then."""
    return call.operation in (SCATTER, SCATTERV, GATHERV) and call.memory_type == ON_HOST


cdef inline u64 result_bytes(const Call* call, int rank) noexcept nogil:
    """How much of a reduction's result a rank gets."""
    if call.operation == REDUCE_SCATTER:
        return call.counts[rank]
    return call.total if call.operation == ALLREDUCE or rank == call.root else 0
