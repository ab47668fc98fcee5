from ..._base.native cimport Plan, u32, u64
from ..._transport.contract cimport Abilities
from ..call.operation cimport (
    BARRIER, BCAST, EAGER, PULL, PUSH, SPLIT, STAGED, Call, Route, block_bytes)


# What a rank's header offers its peers.
cpdef enum Offer:
    INLINE = 1       # its block travels with the header
    SEND_MAPPED = 2  # peers can map what it sends, if it sends anything
    RECV_MAPPED = 4  # peers can map where it receives, if it receives anything
    TYPED = 128      # a buffer has a typemap, which the kernel's copies cannot follow


cpdef enum:
    HEADER_SLOTS = 16


cdef enum:
    SHORTEST_CHUNK = 8 << 10  # no less than an inline block
    # A Bcast's may be this many times as long where the other plan has two barriers on the tree.
    LONGER_BCAST = 4


# What a rank of a v-form says of its two blocks with one peer. A table of them follows its header.
cdef struct Extents:
    u64 sent_bytes
    u64 sent_offset  # among the inline blocks, if it offers those
    u64 received_bytes
    u64 received_offset


cdef inline size_t most_steps(int size) noexcept nogil:
    return 10 * size + 4


cdef inline u64 staging_bytes(const Abilities* can, int size) noexcept nogil:
    return can.depth * (max(can.chunk, size * <u64>SHORTEST_CHUNK) if can.pull
                        else size * can.chunk)


cdef inline u64 longest_inline_bcast(const Abilities* can) noexcept nogil:
    return can.inline_bytes * (LONGER_BCAST if can.has_tree else 1)


cdef inline u32 make_offer(
        const Call* call, const Abilities* can, bint send_mapped, bint recv_mapped) noexcept nogil:
    cdef u64 own = block_bytes(call, call.rank)
    if call.operation == BARRIER and can.inline_bytes == 0:
        return SEND_MAPPED | RECV_MAPPED
    # A sender aims at the place that its block has in its own buffer, so layouts must agree.
    recv_mapped = call.packed and (recv_mapped or own == call.total)
    # A root decides before it has seen any header, so Bcast goes by size alone.
    if (call.largest <= longest_inline_bcast(can) if call.operation == BCAST
            else call.largest <= can.inline_bytes and (
                call.largest < can.direct_bytes or not recv_mapped)):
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


cdef u32 plan_handshake(Plan* plan, const Call* call, u32 offer, u32 unchecked) noexcept nogil
cdef void plan_body(Plan* plan, const Call* call, const Abilities* can, Route route) noexcept nogil
