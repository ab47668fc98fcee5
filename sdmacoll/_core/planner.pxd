from .._base.native cimport Plan, u32, u64
from .._base.reduction cimport Reduction
from .._transport.contract cimport Abilities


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
    # Personal calls, in which a block has one sender and one receiver.
    GATHER
    SCATTER
    ALLTOALL
    GATHERV
    SCATTERV
    ALLTOALLV
    # Reductions.
    REDUCE
    ALLREDUCE
    REDUCE_SCATTER  # the block form too


# Where a call's arrays are. All ranks must agree.
cpdef enum Residence:
    ON_HOST
    ON_GPU
    ON_GPU_NONBLOCKING


# What a rank's header offers its peers.
cpdef enum Offer:
    INLINE = 1       # its block travels with the header
    SEND_MAPPED = 2  # peers can map what it sends, if it sends anything
    RECV_MAPPED = 4  # peers can map where it receives, if it receives anything
    TYPED = 128      # a buffer has a typemap, which the kernel's copies cannot follow


cpdef enum Route:
    EAGER   # blocks are read from the headers
    PUSH    # senders write into receive buffers
    PULL    # receivers read from send buffers
    SPLIT   # the root pushes a share while the receivers pull the rest
    STAGED  # blocks pass through staging slots, in a pipeline


cpdef enum:
    HEADER_SLOTS = 16


cdef enum:
    SHORTEST_CHUNK = 8 << 10  # no less than an inline block


# Offsets are from the start of this rank's send or receive buffer.
#
# In Bcast and Allgather(v), each rank gets one block from every rank. Blocks may be empty.
#
# A personal call's buffers do not overlap, but for an own block that is in place. In the v-forms
# only the two ends of a block know its size, so `total` is 0 and `largest` is this rank's own.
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
    const u64* send_counts  # personal v-forms: bytes for each rank
    const u64* send_offsets
    u64 signature       # of the blocks that it sends to peers, or else of those that it receives
    Reduction reduction     # in other calls, their label
    Residence residence
    bint packed         # the blocks are received end to end, in rank order
    bint in_place       # this rank's own block is where it belongs already


# What a rank of a v-form says of its two blocks with one peer. A table of them follows its header.
cdef struct Terms:
    u64 sent_bytes
    u64 sent_offset  # among the inline blocks, if it offers those
    u64 received_bytes
    u64 received_offset


cdef inline Reduction label_of(label) noexcept:
    """A call of ours may be a step of another, such as one of objects. Its label, unless None, has
    that one's number in explain.LABELS, and above that byte the number of its op."""
    cdef int number = 0 if label is None else label
    return Reduction(number & 255, number >> 8)


cdef inline bint is_personal(Operation operation) noexcept nogil:
    return GATHER <= operation <= ALLTOALLV


cdef inline bint has_own_counts(Operation operation) noexcept nogil:
    """Whether it is a personal v-form."""
    return GATHERV <= operation <= ALLTOALLV


cdef inline bint has_root(Operation operation) noexcept nogil:
    return operation in (BCAST, GATHER, SCATTER, GATHERV, SCATTERV, REDUCE)


cdef inline bint is_reduction(Operation operation) noexcept nogil:
    return operation >= REDUCE


cdef inline bint combines(Operation operation) noexcept nogil:
    """Whether all ranks' inputs must have one layout."""
    return is_reduction(operation) or operation == MPI_REDUCTION


cdef inline bint has_common_counts(Operation operation) noexcept nogil:
    return operation == ALLGATHERV or operation == REDUCE_SCATTER


cdef inline u64 block_bytes(const Call* call, int rank) noexcept nogil:
    if has_common_counts(call.operation):
        return call.counts[rank]
    return 0 if call.operation == BCAST and rank != call.root else call.largest


cdef inline u64 block_offset(const Call* call, int rank) noexcept nogil:
    if has_common_counts(call.operation):
        return call.offsets[rank]
    return 0 if call.operation == BCAST else rank * call.largest


# The blocks of a personal call. They include the rank's own, even if that is in place.

cdef inline u64 sent_bytes(const Call* call, int peer) noexcept nogil:
    if call.operation >= GATHERV:
        return call.send_counts[peer]
    if call.operation == GATHER:
        return call.largest if peer == call.root else 0
    return call.largest if call.operation == ALLTOALL or call.rank == call.root else 0


cdef inline u64 sent_offset(const Call* call, int peer) noexcept nogil:
    if call.operation >= GATHERV:
        return call.send_offsets[peer]
    return 0 if call.operation == GATHER else peer * call.largest


cdef inline u64 received_bytes(const Call* call, int peer) noexcept nogil:
    if call.operation >= GATHERV:
        return call.counts[peer]
    if call.operation == SCATTER:
        return call.largest if peer == call.root else 0
    return call.largest if call.operation == ALLTOALL or call.rank == call.root else 0


cdef inline u64 received_offset(const Call* call, int peer) noexcept nogil:
    if call.operation >= GATHERV:
        return call.offsets[peer]
    return 0 if call.operation == SCATTER else peer * call.largest


cdef inline u64 bytes_from(const Call* call, int peer) noexcept nogil:
    """In any call but a reduction."""
    return received_bytes(call, peer) if is_personal(call.operation) else block_bytes(call, peer)


cdef inline bint sends_to(const Call* call, int peer) noexcept nogil:
    """In a call that moves blocks to or from a root. In any other, False."""
    if peer == call.rank or not has_root(call.operation) or is_reduction(call.operation):
        return False
    return call.rank == call.root if call.operation == BCAST else sent_bytes(call, peer) != 0


cdef inline bint allows_room(const Call* call) noexcept nogil:
    """Whether a receiver may expect more than its sender has. A GPU's program is fixed by then."""
    return call.operation in (SCATTER, SCATTERV, GATHERV) and call.residence == ON_HOST


cdef inline u64 result_bytes(const Call* call, int rank) noexcept nogil:
    """How much of a reduction's result a rank gets."""
    if call.operation == REDUCE_SCATTER:
        return call.counts[rank]
    return call.total if call.operation == ALLREDUCE or rank == call.root else 0


cdef inline size_t most_steps(int size) noexcept nogil:
    return 10 * size + 4


cdef inline u64 staging_bytes(const Abilities* can, int size) noexcept nogil:
    return can.depth * (max(can.chunk, size * <u64>SHORTEST_CHUNK) if can.pull
                        else size * can.chunk)


cdef inline u32 make_offer(
        const Call* call, const Abilities* can, bint send_mapped, bint recv_mapped) noexcept nogil:
    cdef u64 own = block_bytes(call, call.rank)
    if call.operation == BARRIER and can.inline_bytes == 0:
        return SEND_MAPPED | RECV_MAPPED
    # A sender aims at the place that its block has in its own buffer, so layouts must agree.
    recv_mapped = call.packed and (recv_mapped or own == call.total)
    if call.largest <= can.inline_bytes:
        # A root decides before it has seen any header, so Bcast goes by size alone.
        if call.operation == BCAST or call.largest < can.direct_bytes or not recv_mapped:
            return INLINE | SEND_MAPPED
    return (SEND_MAPPED if send_mapped or own == 0 else 0) | (RECV_MAPPED if recv_mapped else 0)


cdef inline Route choose_route(
        const Call* call, const Abilities* can, u32 common) noexcept nogil:
    """`common` is what all awaited headers offer, ours too. So every rank chooses alike."""
    if common & INLINE:
        return EAGER
    cdef bint can_pull = can.pull and (common & SEND_MAPPED or can.any_memory)
    if call.operation == BCAST and can_pull and (common & RECV_MAPPED or can.any_memory):
        return SPLIT
    if common & RECV_MAPPED:
        return PUSH
    return PULL if can_pull else STAGED


cdef u32 plan_opening(Plan* plan, const Call* call, u32 offer, u32 unchecked) noexcept nogil
cdef void plan_body(Plan* plan, const Call* call, const Abilities* can, Route route) noexcept nogil
