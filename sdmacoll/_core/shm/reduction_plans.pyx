"""Plans for Reduce, Allreduce and Reduce_scatter on one machine.

Every route reduces each element once, from all ranks' inputs in rank order. So the bits of a result
depend on neither the route nor the size. A small input travels with its header, and whoever needs
the result reduces it. A larger one is cut into slices, and each is reduced by the rank that owns
it.
"""

from ..._base.native cimport (
    kCredit, kData, kGet, kNoSignal, kPut, kQuiet, kRecv, kSend, kSignal, kStage, kWait)
from ..runtime.steps cimport add, begin, pieces_of, refills, repeat, repeat_copy
from .patterns cimport fill_partition, neighbour, partition_chunk, plan_headers, quiet_all


cdef inline bint gets_slice(const Call* call, int rank, int owner) noexcept nogil:
    return rank == owner if call.operation == REDUCE_SCATTER else result_bytes(call, rank) != 0


cdef inline u64 result_offset(const Call* call, Slice part) noexcept nogil:
    return 0 if call.operation == REDUCE_SCATTER else part.offset


cdef u32 plan_reduction_handshake(
        Plan* plan, const Call* call, u32 offer, u32 unchecked) noexcept nogil:
    cdef bint to_root = call.operation == REDUCE, is_root = call.rank == call.root
    cdef bint posts = offer & INLINE and not (to_root and is_root)
    return plan_headers(plan, call, call.total if posts else 0, posts and to_root, False, unchecked)


cdef void plan_reduction(
        Plan* plan, const Call* call, const Abilities* can, Route route) noexcept nogil:
    begin(plan, call.total)
    plan.reduction = call.reduction
    if route == STAGED:
        plan_staged(plan, call, can)
        return
    if route == SPLIT:
        reduce_through_kernel(plan, call, can)
    else:
        reduce_directly(plan, call, route)
    if route != EAGER:
        await_owners(plan, call, route)


cdef void reduce_directly(Plan* plan, const Call* call, Route route) noexcept nogil:
    """One pass, from the ranks' headers or send buffers into the receive buffers."""
    cdef Slice own = slice_of(call, route, call.rank)
    cdef bint aside = shifts_in_place(call)
    cdef int rank, distance
    if own.nbytes:
        if aside:
            add_copy(plan, kPut, call.rank, kSend, own.offset, kStage, 0, own.nbytes)
        for rank in range(call.size):
            if aside and rank == call.rank:
                operand(plan, rank, kStage, 0, own.nbytes)
            else:
                operand(plan, rank, kSend, own.offset, own.nbytes)
        for distance in range(call.size if route == EAGER else 1, call.size + 1):
            rank = neighbour(call, distance)
            if gets_slice(call, rank, call.rank):
                store(plan, rank, kRecv, result_offset(call, own), own.nbytes)


cdef inline void await_owners(Plan* plan, const Call* call, Route route) noexcept nogil:
    """Each says when it has finished with the others' buffers."""
    cdef int distance
    for distance in range(1, call.size if slice_of(call, route, call.rank).nbytes else 0):
        add(plan, kSignal, neighbour(call, distance), kData).first = plan.rounds - 1
    for distance in range(1, call.size):
        if slice_of(call, route, neighbour(call, distance)).nbytes:
            add(plan, kWait, neighbour(call, distance), kData).first = plan.rounds - 1


cdef void reduce_through_kernel(Plan* plan, const Call* call, const Abilities* can) noexcept nogil:
    """Get a piece of our slice from each peer, reduce, and put the result. The staging is only our
    own scratch space here, so it stays in our cache and no rank waits until the end."""
    cdef Slice own = slice_of(call, SPLIT, call.rank)
    cdef bint keeps = gets_slice(call, call.rank, call.rank)
    cdef u8 region = kRecv if keeps else kStage
    cdef int rank, distance
    plan.chunk = partition_chunk(can, call.size) * can.depth
    cdef u64 place = result_offset(call, own) if keeps else call.rank * plan.chunk
    if own.nbytes:
        for distance in range(1, call.size):
            rank = neighbour(call, distance)
            repeat_copy(plan, add_copy(
                plan, kGet, rank, kSend, own.offset, kStage, rank * plan.chunk, own.nbytes), 0)
        for rank in range(call.size):
            repeat_copy(plan, operand(plan, rank, kSend, own.offset, own.nbytes)
                        if rank == call.rank
                        else operand(plan, call.rank, kStage, rank * plan.chunk, own.nbytes), 0)
        repeat_copy(plan, store(plan, call.rank, region, place, own.nbytes), 0)
        for distance in range(1, call.size):
            rank = neighbour(call, distance)
            if gets_slice(call, rank, call.rank):
                repeat_copy(plan, add_copy(
                    plan, kPut, rank, region, place, kRecv, own.offset, own.nbytes), 0)


cdef void plan_staged(Plan* plan, const Call* call, const Abilities* can) noexcept nogil:
    """A pipeline of three stages: pass a piece of each slice to its owner, reduce a piece of ours,
    and collect a piece of each owner's result.

    A result is also the credit for its operands' slots. An operand, in turn, shows that its sender
    has collected the result whose slot comes next.
    """
    cdef Slice part
    cdef int distance, peer
    plan.depth = can.depth
    plan.chunk = partition_chunk(can, call.size) // (1 if can.pull else 2)  # results need some too
    for distance in range(1, call.size):
        peer = neighbour(call, distance)
        part = slice_of(call, STAGED, peer)
        if part.nbytes:
            fill_partition(plan, call, can, peer, part.offset, part.nbytes)
    part = slice_of(call, STAGED, call.rank)
    if part.nbytes:
        reduce_slice(plan, call, can, part)
        hand_out_slice(plan, call, can, part)
    collect_slices(plan, call, can)
    quiet_all(plan, call, can)


cdef void reduce_slice(Plan* plan, const Call* call, const Abilities* can,
                       Slice own) noexcept nogil:
    """Into our receive buffer, and for each peer over its operand, whose lines we have just read.
    Where peers' staging is out of reach, theirs goes into our own partition, which no operand
    needs."""
    cdef u64 partition = plan.chunk * plan.depth, own_partition = call.rank * partition
    cdef u32 pieces = pieces_of(plan, own.nbytes)
    cdef bint aside = shifts_in_place(call) and own.offset < plan.chunk
    cdef int rank, distance
    cdef Step* step
    if aside:  # a piece would overlap its own result
        repeat_copy(plan, add_copy(
            plan, kPut, call.rank, kSend, own.offset, kStage, own_partition, own.nbytes), 0)
    for rank in range(call.size if can.queued and shifts_in_place(call) else 0):
        repeat(plan, add(plan, kQuiet, rank, kNoSignal), 1, pieces)
    for distance in range(1, call.size):
        repeat(plan, add(plan, kWait, neighbour(call, distance), kData), 1, pieces)
    for rank in range(call.size):
        if rank == call.rank and not aside:
            step = operand(plan, rank, kSend, own.offset, own.nbytes)
        elif can.pull:
            step = operand(plan, rank, kStage, own_partition, own.nbytes)
        else:
            step = operand(plan, call.rank, kStage, rank * partition, own.nbytes)
        repeat(plan, step, 1, pieces)
    if gets_slice(call, call.rank, call.rank):
        repeat(plan, store(plan, call.rank, kRecv, result_offset(call, own), own.nbytes), 1, pieces)
    for distance in range(1, call.size):
        rank = neighbour(call, distance)
        if gets_slice(call, rank, call.rank):
            step = store(plan, rank if can.pull else call.rank, kStage, own_partition, own.nbytes)
            repeat(plan, step, 1, pieces)
            if not can.pull:
                break


cdef void hand_out_slice(
        Plan* plan, const Call* call, const Abilities* can, Slice own) noexcept nogil:
    cdef u64 partition = plan.chunk * plan.depth
    cdef int distance, peer
    cdef Step* step
    for distance in range(1, call.size):
        peer = neighbour(call, distance)
        if not gets_slice(call, peer, call.rank):
            if refills(plan, own.nbytes):
                repeat(plan, add(plan, kSignal, peer, kCredit), 1, refills(plan, own.nbytes))
        elif can.pull:
            repeat(plan, add(plan, kSignal, peer, kCredit), 1, pieces_of(plan, own.nbytes))
        else:
            step = add_copy(plan, kPut, peer, kStage, call.rank * partition, kStage,
                            (call.size + call.rank) * partition, own.nbytes)
            step.signal = kCredit
            repeat_copy(plan, step, 1)


cdef void collect_slices(Plan* plan, const Call* call, const Abilities* can) noexcept nogil:
    cdef u64 partition = plan.chunk * plan.depth
    cdef u32 lag = min(plan.depth - 1, <u32>2), most = 0
    cdef int distance, peer
    cdef Slice part
    cdef Step* step
    for distance in range(1, call.size):
        peer = neighbour(call, distance)
        part = slice_of(call, STAGED, peer)
        if part.nbytes and gets_slice(call, call.rank, peer):
            repeat(plan, add(plan, kWait, peer, kCredit), lag, pieces_of(plan, part.nbytes))
            step = add_copy(plan, kPut, call.rank, kStage,
                            (peer if can.pull else call.size + peer) * partition, kRecv,
                            part.offset,
                            part.nbytes)
            repeat_copy(plan, step, lag)
            most = max(most, refills(plan, part.nbytes))
        elif refills(plan, part.nbytes):
            repeat(plan, add(plan, kWait, peer, kCredit), plan.depth - 1,
                   refills(plan, part.nbytes))
    if can.queued and most:  # these copies and our next operands travel on different queues
        repeat(plan, add(plan, kQuiet, call.rank, kNoSignal), lag, most)
