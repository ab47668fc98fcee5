from .._base.native cimport Plan, u32, u64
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


cpdef enum Route:
    EAGER   # blocks are read from the headers
    PUSH    # senders write into receive buffers
    PULL    # receivers read from send buffers
    SPLIT   # the root pushes a share while the receivers pull the rest
    STAGED  # blocks pass through staging slots, in a pipeline


cpdef enum:
    HEADER_SLOTS = 16


# Every operation here gives each rank one block from every rank. Blocks may be empty.
cdef struct Call:
    Operation operation
    int rank
    int size
    int root
    u64 total           # bytes in all blocks
    u64 largest         # bytes in the largest block
    const u64* counts   # Allgatherv: bytes in each block
    const u64* offsets  # Allgatherv: where each goes in this rank's receive buffer
    Residence residence
    bint packed         # the blocks are received end to end, in rank order
    bint in_place       # this rank's own block is where it belongs already


cdef inline u64 block_bytes(const Call* call, int rank) noexcept nogil:
    if call.operation == ALLGATHERV:
        return call.counts[rank]
    return 0 if call.operation == BCAST and rank != call.root else call.largest


cdef inline u64 block_offset(const Call* call, int rank) noexcept nogil:
    if call.operation == ALLGATHERV:
        return call.offsets[rank]
    return 0 if call.operation == BCAST else rank * call.largest


cdef inline size_t most_steps(int size) noexcept nogil:
    return 6 * size + 2


cdef inline u64 staging_bytes(const Abilities* can, int size) noexcept nogil:
    return can.chunk * can.depth * (1 if can.pull else size)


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
