from ..._base.native cimport Plan, u32, u64
from ..._transport.contract cimport Abilities
from ..call.operation cimport (
    ALLTOALL, ALLTOALLV, EAGER, GATHER, GATHERV, PULL, PUSH, SCATTER, SCATTERV, STAGED, Call, Route,
    received_bytes, sent_bytes)
from .planner cimport INLINE, RECV_MAPPED, SEND_MAPPED, TYPED, Extents


cdef inline bint gathers(const Call* call) noexcept nogil:
    return call.operation == GATHER or call.operation == GATHERV


cdef inline bint scatters(const Call* call) noexcept nogil:
    return call.operation == SCATTER or call.operation == SCATTERV


cdef inline u64 equal_blocks_out(const Call* call) noexcept nogil:
    """The bytes that each sender of equal blocks has for its peers."""
    return call.largest if call.operation == GATHER else call.total - call.largest


cdef inline u64 outgoing_bytes(const Call* call) noexcept nogil:
    cdef u64 outgoing = 0
    cdef int peer
    for peer in range(call.size):
        if peer != call.rank:
            outgoing += sent_bytes(call, peer)
    return outgoing


cdef inline Extents implied_extents(const Call* call, int peer, u32 offer) noexcept nogil:
    """A peer's offsets for us, where blocks are equal. Inline blocks leave out the sender's own."""
    cdef u64 offset = call.rank * call.largest
    cdef Extents extents = Extents(0, offset, 0, 0 if call.operation == SCATTER else offset)
    if call.operation == GATHER:
        extents.sent_offset = 0
    elif offer & INLINE and call.rank > peer:
        extents.sent_offset -= call.largest
    return extents


cdef inline u32 personalized_offer(const Call* call, const Abilities* can, u64 outgoing,
                                   bint send_mapped, bint recv_mapped) noexcept nogil:
    cdef bint inline_fits = outgoing <= can.inline_bytes and (can.inline_bytes or not call.largest)
    if call.operation == ALLTOALL or call.operation == ALLTOALLV:
        inline_fits &= not (recv_mapped and call.largest >= can.direct_bytes)
    else:  # a header has room for blocks or for a grant, and a receiver needs the grant
        inline_fits &= scatters(call) == (call.rank == call.root)
    if inline_fits:
        return INLINE
    return (SEND_MAPPED if send_mapped else 0) | (RECV_MAPPED if recv_mapped else 0)


cdef inline Route block_route(const Call* call, const Abilities* can, u64 nbytes, u32 sender,
                              u32 receiver) noexcept nogil:
    """From the offers of a block's two ends, which so choose alike."""
    if nbytes == 0 or sender & INLINE:
        return EAGER
    # A system call costs more than a second copy of a short block.
    cdef bint any_memory = can.any_memory and nbytes > can.inline_bytes and not (
        (sender | receiver) & TYPED)
    cdef bint can_pull = can.pull and (sender & SEND_MAPPED or any_memory)
    cdef bint can_push = receiver & RECV_MAPPED or (any_memory and gathers(call))
    # The root's peers do the copying if they can, since they work side by side.
    if can_push and not (can_pull and scatters(call)):
        return PUSH
    return PULL if can_pull else STAGED


# `offers` has each rank's. Only those that a block joins us to are read.

cdef inline Route route_to(const Call* call, const Abilities* can, const u32* offers,
                           int peer) noexcept nogil:
    return block_route(call, can, sent_bytes(call, peer), offers[call.rank], offers[peer])


cdef inline Route route_from(const Call* call, const Abilities* can, const u32* offers,
                             int peer) noexcept nogil:
    return block_route(call, can, received_bytes(call, peer), offers[peer], offers[call.rank])


cdef inline Route personalized_route(
        const Call* call, const Abilities* can, const u32* offers) noexcept nogil:
    """The most roundabout of this rank's routes."""
    cdef int peer, route = EAGER if call.largest <= can.inline_bytes else PUSH
    for peer in range(call.size):
        if peer != call.rank:
            route = max(route, <int>route_to(call, can, offers, peer),
                        <int>route_from(call, can, offers, peer))
    return <Route>route


cdef u32 write_extents(const Call* call, u32 offer, Extents* table) noexcept nogil
cdef u32 plan_personalized_handshake(
    Plan* plan, const Call* call, u32 offer, u64 outgoing, u32 unchecked) noexcept nogil
cdef void plan_eager_personalized(Plan* plan, const Call* call) noexcept nogil
cdef void plan_personalized(
    Plan* plan, const Call* call, const Abilities* can, const u32* offers) noexcept nogil
