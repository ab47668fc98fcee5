"""Plans for Barrier, Allreduce, Reduce and long Bcast among the many ranks of one machine.

Where the flat plans have each rank signal every other, these have a barrier on the combining tree.
Reductions still take all ranks' inputs in rank order, so they give the same bits.
"""

from ..._base.native cimport (
    kArrive, kAwait, kDepart, kGet, kNoSignal, kPost, kPut, kRecv, kSend, kStage)
from ..call.operation cimport SPLIT, result_bytes
from ..runtime.steps cimport add, add_copy, begin, pieces_of, repeat, repeat_copy
from .patterns cimport neighbour, partition_chunk
from .planner cimport INLINE
from .reduction_plans cimport (
    REACHABLE, Slice, operand, reduce_directly, reduce_through_kernel, slice_of, store)


cdef enum:
    KEEPER = 0  # the rank whose staging has the result of a short reduction
    SLOTS = 2   # one is filled while the other is read


cdef void plan_tree_handshake(
        Plan* plan, const Call* call, const Abilities* can, u32 offer) noexcept nogil:
    """It serves if all ranks have the same fingerprint and signature, and but in a Bcast the same
    offer. Otherwise they go on as in the flat handshake."""
    begin(plan, call.total)
    plan.reduction = call.reduction
    add(plan, kPost, call.rank, kNoSignal).bytes = call.total if offer & INLINE else 0
    add(plan, kArrive, call.rank, kNoSignal)
    if is_reduced_once(call, can, offer):
        reduce_headers(plan, call, Slice(0, call.total))
    add(plan, kDepart, call.rank, kNoSignal)
    if call.rank != call.root and (call.operation == BCAST or offer & REACHABLE):
        add(plan, kAwait, call.root, kNoSignal)  # it chooses the route


cdef void plan_tree_body(
        Plan* plan, const Call* call, const Abilities* can, u32 common) noexcept nogil:
    cdef Route route = tree_route(call, common)
    begin(plan, call.total)
    plan.reduction = call.reduction
    if call.total == 0:
        return
    if call.operation == BCAST and route == STAGED:
        plan_staged_broadcast(plan, call, can)
    elif route == STAGED:
        plan_staged_reduction(plan, call, can)
    elif route == EAGER:
        if not is_reduced_once(call, can, common):
            reduce_headers(plan, call, slice_of(call, STAGED, call.rank))
            add_barriers(plan, call, 0, 1)
        if result_bytes(call, call.rank):
            add_copy(plan, kGet, KEEPER, kStage, 0, kRecv, 0, call.total)
    else:
        if route == SPLIT:
            reduce_through_kernel(plan, call, can)
        elif call.operation != BCAST:
            reduce_directly(plan, call, route)
        elif call.rank != call.root:
            add_copy(plan, kGet, call.root, kSend, 0, kRecv, 0, call.total)
        add_barriers(plan, call, plan.rounds - 1, 1)


cdef inline void add_barriers(Plan* plan, const Call* call, u32 first, u32 count) noexcept nogil:
    repeat(plan, add(plan, kArrive, call.rank, kNoSignal), first, count)
    repeat(plan, add(plan, kDepart, call.rank, kNoSignal), first, count)


cdef inline void reduce_headers(Plan* plan, const Call* call, Slice part) noexcept nogil:
    cdef int rank
    if part.nbytes:
        for rank in range(call.size):
            operand(plan, rank, kSend, part.offset, part.nbytes)
        store(plan, KEEPER, kStage, part.offset, part.nbytes)


cdef void plan_staged_broadcast(Plan* plan, const Call* call, const Abilities* can) noexcept nogil:
    """The root stages each piece once, and all read it while the root stages the next."""
    plan.depth, plan.chunk = SLOTS, partition_chunk(can, call.size) * call.size
    if call.rank == call.root:
        repeat_copy(plan, add_copy(plan, kPut, call.rank, kSend, 0, kStage, 0, call.total), 0)
    else:
        repeat_copy(plan, add_copy(plan, kGet, call.root, kStage, 0, kRecv, 0, call.total), 1)
    add_barriers(plan, call, 0, pieces_of(plan, call.total))


cdef void plan_staged_reduction(Plan* plan, const Call* call, const Abilities* can) noexcept nogil:
    """In a round, stage a piece of each slice, reduce the piece of ours that was staged before, and
    collect the results from the round before. Ours goes into our own partition."""
    cdef Slice own = slice_of(call, STAGED, call.rank), part
    cdef bint receives = result_bytes(call, call.rank) != 0
    cdef int distance, peer
    plan.depth, plan.chunk = SLOTS, partition_chunk(can, call.size) * can.depth // SLOTS
    cdef u64 partition = plan.chunk * SLOTS, own_partition = call.rank * partition
    for distance in range(1, call.size):
        peer = neighbour(call, distance)
        part = slice_of(call, STAGED, peer)
        if part.nbytes:
            repeat_copy(plan, add_copy(plan, kPut, call.rank, kSend, part.offset, kStage,
                                       peer * partition, part.nbytes), 0)
    for peer in range(call.size if own.nbytes else 0):
        repeat_copy(plan, operand(plan, peer, kSend, own.offset, own.nbytes) if peer == call.rank
                    else operand(plan, peer, kStage, own_partition, own.nbytes), 1)
    if own.nbytes:
        if receives:
            repeat_copy(plan, store(plan, call.rank, kRecv, own.offset, own.nbytes), 1)
        repeat_copy(plan, store(plan, call.rank, kStage, own_partition, own.nbytes), 1)
    for distance in range(1, call.size if receives else 0):
        peer = neighbour(call, distance)
        part = slice_of(call, STAGED, peer)
        if part.nbytes:
            repeat_copy(plan, add_copy(
                plan, kGet, peer, kStage, peer * partition, kRecv, part.offset, part.nbytes), 2)
    cdef u64 longest = max(slice_of(call, STAGED, 0).nbytes,
                           slice_of(call, STAGED, call.root).nbytes)
    add_barriers(plan, call, 0, pieces_of(plan, longest) + 1)
