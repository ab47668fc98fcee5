"""Turns a call into plans. These are for Barrier, Bcast and Allgather(v).

A call has a handshake, in which ranks exchange headers, and a body, which moves the blocks by the
route that the headers allow. Planning takes a few nanoseconds for each peer, which is no more
than a cache of plans would, so every call is planned afresh.
"""

from ..._base.lines cimport CACHE_LINE
from ..._base.native cimport (
    Step, kCredit, kData, kGet, kNoSignal, kPut, kQuiet, kRecv, kSend, kSignal, kStage, kWait)
from ..call.operation cimport block_offset
from ..runtime.steps cimport add, add_copy, begin, pieces_of, repeat, repeat_copy
from .patterns cimport (
    can_swap, first_half, neighbour, partition_chunk, plan_headers, quiet_all, swap_blocks)


cdef enum:
    LONG_PULL = 8 << 20
    PULL_CHUNK = 256 << 10


cdef u32 plan_handshake(Plan* plan, const Call* call, u32 offer, u32 unchecked) noexcept nogil:
    return plan_headers(plan, call, block_bytes(call, call.rank) if offer & INLINE else 0,
                        call.operation == BCAST and offer & INLINE, call.rank != call.root,
                        unchecked)


cdef void plan_body(Plan* plan, const Call* call, const Abilities* can, Route route) noexcept nogil:
    begin(plan, call.total)
    if route == EAGER:
        plan_eager(plan, call)
        return
    if call.operation == BARRIER:
        plan_barrier(plan, call)
    elif route == PUSH:
        plan_push(plan, call)
    elif route == PULL:
        plan_pull(plan, call)
    elif route == SPLIT:
        plan_split(plan, call)
    elif call.size == 2 and can_swap(can, block_bytes(call, 0), block_bytes(call, 1)):
        plan_swap(plan, call, can)
    else:
        plan_staged(plan, call, can)
    quiet_all(plan, call, can)


cdef inline Step* put_block(Plan* plan, const Call* call, int peer) noexcept nogil:
    return add_copy(plan, kPut, peer, kSend, 0, kRecv, block_offset(call, call.rank),
                    block_bytes(call, call.rank))


cdef inline Step* get_block(Plan* plan, const Call* call, int peer) noexcept nogil:
    return add_copy(plan, kGet, peer, kSend, 0, kRecv, block_offset(call, peer),
                    block_bytes(call, peer))


cdef inline bint places_own_block(const Call* call) noexcept nogil:
    return not call.in_place and block_bytes(call, call.rank) > 0


cdef inline void wait_for_all(Plan* plan, const Call* call, int signal) noexcept nogil:
    cdef int distance
    for distance in range(1, call.size):
        add(plan, kWait, neighbour(call, distance), signal).first = plan.rounds - 1


cdef void plan_barrier(Plan* plan, const Call* call) noexcept nogil:
    cdef int distance
    for distance in range(1, call.size):
        add(plan, kSignal, neighbour(call, distance), kData)
    wait_for_all(plan, call, kData)


cdef inline void plan_eager(Plan* plan, const Call* call) noexcept nogil:
    cdef int distance, peer
    for distance in range(1, call.size):
        peer = neighbour(call, distance)
        if block_bytes(call, peer):
            get_block(plan, call, peer)
    if places_own_block(call):
        put_block(plan, call, call.rank)


cdef void plan_push(Plan* plan, const Call* call) noexcept nogil:
    cdef int distance, peer
    if block_bytes(call, call.rank):
        for distance in range(1, call.size):
            put_block(plan, call, neighbour(call, distance)).signal = kData
    if places_own_block(call):
        put_block(plan, call, call.rank)
    for distance in range(1, call.size):
        peer = neighbour(call, distance)
        if block_bytes(call, peer):
            add(plan, kWait, peer, kData)


cdef void plan_pull(Plan* plan, const Call* call) noexcept nogil:
    """Long blocks go in chunks. A block's owner and its readers then pass over it together, and it
    comes from memory only once. Shorter ones are still in cache, and lose by it."""
    cdef int distance, peer
    cdef u32 pieces
    if call.largest > LONG_PULL:
        plan.chunk = PULL_CHUNK
    for distance in range(1, call.size):
        peer = neighbour(call, distance)
        if block_bytes(call, peer):
            pieces = pieces_of(plan, block_bytes(call, peer))
            repeat(plan, get_block(plan, call, peer), 0, pieces)
            add(plan, kSignal, peer, kCredit).first = pieces - 1
    if places_own_block(call):
        repeat(plan, put_block(plan, call, call.rank), 0,
               pieces_of(plan, block_bytes(call, call.rank)))
    if block_bytes(call, call.rank):
        wait_for_all(plan, call, kCredit)


cdef void plan_split(Plan* plan, const Call* call) noexcept nogil:
    """The root writes 1/size of the message to each receiver, so all ranks copy equally much."""
    cdef u64 pulled = (call.total - call.total // call.size) // CACHE_LINE * CACHE_LINE
    cdef int distance
    if call.rank == call.root:
        for distance in range(1, call.size):
            add_copy(plan, kPut, neighbour(call, distance), kSend, pulled, kRecv, pulled,
                     call.total - pulled).signal = kData
        wait_for_all(plan, call, kCredit)
    else:
        add_copy(plan, kGet, call.root, kSend, 0, kRecv, 0, pulled).signal = kCredit
        add(plan, kWait, call.root, kData)


cdef void plan_swap(Plan* plan, const Call* call, const Abilities* can) noexcept nogil:
    """With more ranks, it is better to stage a block once for all its readers."""
    cdef int peer = 1 - call.rank
    cdef u64 nbytes = block_bytes(call, peer), half = first_half(nbytes)
    cdef u64 own = block_offset(call, call.rank)
    plan.chunk, plan.depth = partition_chunk(can, 2), can.depth
    swap_blocks(plan, call, can, peer, 0, block_offset(call, peer), nbytes)
    if places_own_block(call):  # each piece while it is in cache
        repeat_copy(plan, add_copy(plan, kPut, call.rank, kSend, 0, kRecv, own, half), 0)
        repeat_copy(plan, add_copy(
            plan, kPut, call.rank, kSend, half, kRecv, own + half, nbytes - half), 1)


cdef void plan_staged(Plan* plan, const Call* call, const Abilities* can) noexcept nogil:
    """Stage a piece, then take the peers' previous ones while they stage their next.

    A receiver returns a credit for each piece, and a slot is refilled only after the credits for
    its last piece. The plan ends when all credits are back, so it leaves the staging free.
    """
    plan.chunk = can.chunk
    plan.depth = can.depth
    if block_bytes(call, call.rank):
        stage_own_block(plan, call, can.pull)
    take_staged_blocks(plan, call, can)


cdef void stage_own_block(Plan* plan, const Call* call, bint pull) noexcept nogil:
    cdef u64 nbytes = block_bytes(call, call.rank), slots = plan.chunk * plan.depth
    cdef u32 pieces = pieces_of(plan, nbytes)
    cdef int distance, peer
    cdef Step* step
    for distance in range(1, call.size):
        repeat(plan, add(plan, kWait, neighbour(call, distance), kCredit), plan.depth, pieces)
    if pull:
        repeat(plan, add_copy(plan, kPut, call.rank, kSend, 0, kStage, 0, nbytes), 0, pieces)
    for distance in range(1, call.size):
        peer = neighbour(call, distance)
        if pull:
            step = add(plan, kSignal, peer, kData)
        else:
            step = add_copy(plan, kPut, peer, kSend, 0, kStage, call.rank * slots, nbytes)
            step.signal = kData
        repeat(plan, step, 0, pieces)
    if places_own_block(call):
        repeat(plan, put_block(plan, call, call.rank), 0, pieces)


cdef void take_staged_blocks(Plan* plan, const Call* call, const Abilities* can) noexcept nogil:
    cdef u64 nbytes, offset, slots = plan.chunk * plan.depth
    cdef int distance, peer
    cdef Step* step
    for distance in range(1, call.size):
        peer = neighbour(call, distance)
        nbytes, offset = block_bytes(call, peer), block_offset(call, peer)
        if nbytes == 0:
            continue
        repeat(plan, add(plan, kWait, peer, kData), 1, pieces_of(plan, nbytes))
        if can.pull:
            step = add_copy(plan, kGet, peer, kStage, 0, kRecv, offset, nbytes)
            step.signal = kCredit
        else:
            step = add_copy(plan, kPut, call.rank, kStage, peer * slots, kRecv, offset, nbytes)
        repeat(plan, step, 1, pieces_of(plan, nbytes))
    if can.pull:
        return
    if can.queued:  # the copies out of staging and the credits travel on different queues
        repeat(plan, add(plan, kQuiet, call.rank, kNoSignal), 1, pieces_of(plan, call.largest))
    for distance in range(1, call.size):
        peer = neighbour(call, distance)
        if block_bytes(call, peer):
            repeat(plan, add(plan, kSignal, peer, kCredit), 1,
                   pieces_of(plan, block_bytes(call, peer)))
