"""Turns a call into plans.

A call has an opening, in which ranks exchange headers, and a body, which moves the blocks by the
route that the headers allow. Planning takes a few nanoseconds for each peer, which is no more
than a cache of plans would, so every call is planned afresh.
"""

from libcpp.vector cimport vector

from .._base.native cimport (
    Step, kAwait, kCredit, kData, kGet, kNoSignal, kPost, kPut, kQuiet, kRecv, kSend, kSignal,
    kStage, kWait)
from .steps cimport add, add_copy, begin, repeat


cdef enum:
    CACHE_LINE = 64
    LONG_PULL = 8 << 20
    PULL_CHUNK = 256 << 10


cdef inline int neighbour(const Call* call, int distance) noexcept nogil:
    """Each rank starts with a different peer, so that none is everyone's first."""
    cdef int peer = call.rank + distance
    return peer if peer < call.size else peer - call.size


cdef u32 plan_opening(Plan* plan, const Call* call, u32 offer, u32 unchecked) noexcept nogil:
    """`unchecked` counts the calls since we last awaited every rank. Returns its new value.

    Awaiting every rank proves that all have finished with our earlier headers. That is the credit
    for the next HEADER_SLOTS - 1, so the root of small broadcasts runs that far ahead.
    """
    cdef int distance
    begin(plan, 0)
    add(plan, kPost, call.rank, kNoSignal).bytes = (
        block_bytes(call, call.rank) if offer & INLINE else 0)
    if call.operation == BCAST and offer & INLINE and unchecked < HEADER_SLOTS - 2:
        if call.rank != call.root:
            add(plan, kAwait, call.root, kNoSignal)
        return unchecked + 1
    for distance in range(1, call.size):
        add(plan, kAwait, neighbour(call, distance), kNoSignal)
    return 0


cdef void plan_body(Plan* plan, const Call* call, const Abilities* can, Route route) noexcept nogil:
    cdef int distance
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
    else:
        plan_staged(plan, call, can)
    if can.queued:  # the caller gets its buffers back, and may then even exit
        for distance in range(call.size):
            add(plan, kQuiet, neighbour(call, distance), kNoSignal).first = plan.rounds - 1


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


cdef inline u32 pieces_of(const Plan* plan, u64 nbytes) noexcept nogil:
    return 1 if nbytes <= plan.chunk else (nbytes - 1) // plan.chunk + 1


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


cdef class Preview:
    """One rank's plans for a call as Python data, made by the functions that real calls use."""

    cdef Call call
    cdef Abilities can
    cdef Plan plan
    cdef vector[Step] steps
    cdef vector[u64] counts, offsets

    def __init__(self, Abilities can, Operation operation, int rank, int root, counts, offsets,
                 bint packed, bint in_place):
        self.can, self.counts, self.offsets = can, counts, offsets
        self.call = Call(
            operation=operation, rank=rank, size=len(counts), root=root, total=sum(counts),
            largest=max(counts), counts=self.counts.data(), offsets=self.offsets.data(),
            residence=ON_HOST, packed=packed, in_place=in_place)
        self.steps.resize(2 * most_steps(len(counts)))
        self.plan.steps = self.steps.data()

    def staging_bytes(self):
        return staging_bytes(&self.can, self.call.size)

    def offer(self, bint send_mapped, bint recv_mapped):
        return make_offer(&self.call, &self.can, send_mapped, recv_mapped)

    def opening(self, u32 offer, u32 unchecked):
        unchecked = plan_opening(&self.plan, &self.call, offer, unchecked)
        return self.export(), unchecked

    def body(self, u32 common):
        cdef Route route = choose_route(&self.call, &self.can, common)
        plan_body(&self.plan, &self.call, &self.can, route)
        return self.export(), route

    cdef dict export(self):
        assert self.plan.count <= most_steps(self.call.size)
        return {"steps": [self.steps[i] for i in range(self.plan.count)],
                "rounds": self.plan.rounds, "depth": self.plan.depth, "chunk": self.plan.chunk}
