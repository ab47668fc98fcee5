"""Plans for Gather, Scatter, Alltoall and their v-forms.

Each block takes the route that the headers of its two ends allow. A peer's regions are bound to
its very block with us, so offsets in them are 0.
"""

from ..._base.native cimport (
    Step, kCredit, kData, kGet, kNoSignal, kPut, kQuiet, kRecv, kSend, kSignal, kStage, kWait)
from ..call.fingerprint cimport mix
from ..call.operation cimport received_offset, sent_offset
from ..runtime.steps cimport add, add_copy, begin, pieces_of, refills, repeat, repeat_copy
from .patterns cimport (
    can_swap, fill_partition, neighbour, partition_chunk, plan_headers, quiet_all, swap_blocks)


cdef inline u32 digest_block(int sender, int receiver, u64 nbytes) noexcept nogil:
    return <u32>mix(mix(<u64>sender << 32 | <u32>receiver, 0), nbytes) if nbytes else 0


cdef u32 write_extents(const Call* call, u32 offer, Extents* table) noexcept nogil:
    """Returns this rank's checksum. All ranks' add up to 0 if their counts agree, which lets a rank
    see a disagreement between two others."""
    cdef u64 packed = 0, sent, received
    cdef u32 checksum = 0
    cdef int peer
    for peer in range(call.size):
        if peer != call.rank:
            sent, received = sent_bytes(call, peer), received_bytes(call, peer)
            table[peer] = Extents(sent, packed if offer & INLINE else sent_offset(call, peer),
                                  received, received_offset(call, peer))
            packed += sent
            checksum += digest_block(call.rank, peer, sent) - digest_block(peer, call.rank,
                                                                           received)
    return checksum


cdef u32 plan_personalized_handshake(
        Plan* plan, const Call* call, u32 offer, u64 outgoing, u32 unchecked) noexcept nogil:
    cdef bint needs_root = scatters(call) and call.rank != call.root
    cdef bint only_posts = offer & INLINE and (gathers(call) or scatters(call))
    return plan_headers(plan, call, outgoing if offer & INLINE else 0, needs_root or only_posts,
                        needs_root, unchecked)


cdef inline Step* put_block(Plan* plan, const Call* call, int peer) noexcept nogil:
    return add_copy(plan, kPut, peer, kSend, sent_offset(call, peer), kRecv,
                    received_offset(call, peer) if peer == call.rank else 0, sent_bytes(call, peer))


cdef inline Step* get_block(Plan* plan, const Call* call, int peer) noexcept nogil:
    return add_copy(
        plan, kGet, peer, kSend, 0, kRecv, received_offset(call, peer), received_bytes(call, peer))


cdef inline bint places_own_block(const Call* call) noexcept nogil:
    return not call.in_place and sent_bytes(call, call.rank) > 0


cdef void plan_eager_personalized(Plan* plan, const Call* call) noexcept nogil:
    cdef int distance
    begin(plan, 0)
    for distance in range(1, call.size):
        if received_bytes(call, neighbour(call, distance)):
            get_block(plan, call, neighbour(call, distance))
    if places_own_block(call):
        put_block(plan, call, call.rank)


cdef void plan_personalized(
        Plan* plan, const Call* call, const Abilities* can, const u32* offers) noexcept nogil:
    cdef u64 sent = 0, received = 0
    cdef int distance, peer
    cdef Route route
    for peer in range(call.size):
        sent += sent_bytes(call, peer)
        received += received_bytes(call, peer)
    begin(plan, max(call.total, sent, received))
    if personalized_route(call, can, offers) == STAGED:
        plan.chunk, plan.depth = partition_chunk(can, call.size), can.depth

    for distance in range(1, call.size):
        peer = neighbour(call, distance)
        route = route_to(call, can, offers, peer)
        if route == PUSH:
            copy_then_signal(plan, put_block(plan, call, peer), kData)
        elif swaps_with(call, can, offers, peer):
            swap_blocks(plan, call, can, peer, sent_offset(call, peer), received_offset(call, peer),
                        sent_bytes(call, peer))
        elif route == STAGED:
            stage_block(plan, call, can, peer)
    for distance in range(1, call.size):
        peer = neighbour(call, call.size - distance)
        route = route_from(call, can, offers, peer)
        if route == PULL:
            copy_then_signal(plan, get_block(plan, call, peer), kCredit)
        elif route == EAGER and received_bytes(call, peer):
            repeat_copy(plan, get_block(plan, call, peer), 0)
    if places_own_block(call):
        repeat_copy(plan, put_block(plan, call, call.rank), 0)
    take_staged_blocks(plan, call, can, offers)

    for distance in range(1, call.size):
        peer = neighbour(call, distance)
        if route_from(call, can, offers, peer) == PUSH:
            add(plan, kWait, peer, kData).first = plan.rounds - 1
        if route_to(call, can, offers, peer) == PULL:
            add(plan, kWait, peer, kCredit).first = plan.rounds - 1
    quiet_all(plan, call, can)


cdef inline bint swaps_with(
        const Call* call, const Abilities* can, const u32* offers, int peer) noexcept nogil:
    return (can_swap(can, sent_bytes(call, peer), received_bytes(call, peer))
            and route_to(call, can, offers, peer) == route_from(call, can, offers, peer) == STAGED)


cdef inline bint takes_staged(
        const Call* call, const Abilities* can, const u32* offers, int peer) noexcept nogil:
    return route_from(call, can, offers, peer) == STAGED and not swaps_with(call, can, offers, peer)


cdef inline void copy_then_signal(Plan* plan, Step* copy, int signal) noexcept nogil:
    repeat_copy(plan, copy, 0)
    if copy.pieces == 1:
        copy.signal = signal
    else:
        add(plan, kSignal, copy.peer, signal).first = copy.pieces - 1


cdef void stage_block(Plan* plan, const Call* call, const Abilities* can, int peer) noexcept nogil:
    cdef u32 credits = refills(plan, sent_bytes(call, peer))
    if credits:
        repeat(plan, add(plan, kWait, peer, kCredit), plan.depth, credits)
    fill_partition(plan, call, can, peer, sent_offset(call, peer), sent_bytes(call, peer))


cdef void take_staged_blocks(
        Plan* plan, const Call* call, const Abilities* can, const u32* offers) noexcept nogil:
    """A round behind the senders, so that they fill one slot while we empty another."""
    cdef u64 nbytes, partition = plan.chunk * plan.depth
    cdef u32 credits, most = 0
    cdef int distance, peer
    cdef Step* step
    for distance in range(1, call.size):
        peer = neighbour(call, call.size - distance)
        if takes_staged(call, can, offers, peer):
            nbytes = received_bytes(call, peer)
            repeat(plan, add(plan, kWait, peer, kData), 1, pieces_of(plan, nbytes))
            step = get_block(plan, call, peer)
            step.source, step.source_offset = kStage, (call.rank if can.pull else peer) * partition
            if not can.pull:
                step.kind, step.peer = kPut, call.rank
            repeat_copy(plan, step, 1)
            most = max(most, refills(plan, nbytes))
    if can.queued and most:  # the copies out of staging and the credits travel on different queues
        repeat(plan, add(plan, kQuiet, call.rank, kNoSignal), 1, most)
    for peer in range(call.size if most else 0):
        if peer != call.rank and takes_staged(call, can, offers, peer):
            if credits := refills(plan, received_bytes(call, peer)):
                repeat(plan, add(plan, kSignal, peer, kCredit), 1, credits)
