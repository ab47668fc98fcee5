# A pipelined broadcast down a binomial tree, or down a chain once it has more pipeline steps than
# machines. Within one machine it is a flat tree. It is for Bcast of any size, and for each block
# of an Allgather(v) above 8 KiB. It needs no work space.

from ..._base.native cimport u64
from ..call.operation cimport ALLGATHER, ALLGATHERV, BCAST, Call, block_bytes, block_offset
from .local_tree cimport hand_round, hops_of
from .moves cimport add, add_copy, pass_down
from .pipeline cimport how_many, piece_for
from .schedule cimport INPUT, OUTPUT, RECEIVE, SEND, Schedule, Spot, kNoLanding
from .topology cimport Topology, member


cdef inline void begin_pipelined_broadcast(Schedule schedule) noexcept nogil:
    cdef const Call* call = schedule.call
    schedule.hears_all = call.operation == ALLGATHER
    schedule.rails = schedule.topology.rails if call.operation == BCAST else 1
    if call.operation != BCAST:  # all ranks have blocks to hand round, so the load is even
        schedule.group_size = 0
    schedule.piece = piece_for(&schedule.limits, call.largest, schedule.rails)
    if call.size <= 2 or schedule.topology.machines == 1:  # nothing is passed on
        schedule.piece = max(call.largest, <u64>1)
    schedule.pieces = how_many(call.largest, schedule.piece)
    schedule.steps = how_many(schedule.pieces, schedule.rails)
    # A tree's root sends each piece once for each level, which a long pipeline cannot hide.
    schedule.is_chain = (
        call.operation == BCAST and schedule.steps >= <u64>schedule.topology.machines)
    schedule.depth = (
        schedule.topology.machines - 1 if schedule.is_chain else schedule.topology.levels)
    schedule.stages = schedule.depth + hops_of(schedule) * (2 if schedule.depth else 1)
    schedule.rounds = schedule.steps + schedule.stages - 1


cdef inline void broadcast_step(Schedule schedule, u64 step, int stage) noexcept nogil:
    """Bcast deals its pieces to the rails, and Allgather its blocks."""
    cdef const Call* call = schedule.call
    cdef int rail, rank
    if call.operation == BCAST:
        for rail in range(schedule.rails):
            if step * schedule.rails + rail < schedule.pieces:
                broadcast_piece(schedule, call.root, step * schedule.rails + rail, rail, stage)
        return
    for rank in range(call.size):
        if step * schedule.piece < block_bytes(call, rank):
            broadcast_piece(schedule, rank, step,
                            schedule.topology.local_rank_of[rank] % schedule.topology.rails, stage)


cdef inline void broadcast_piece(Schedule schedule, int origin, u64 piece, int rail,
                                 int stage) noexcept nogil:
    cdef const Topology* topology = &schedule.topology
    cdef u64 done = piece * schedule.piece
    cdef u64 nbytes = min(schedule.piece, block_bytes(schedule.call, origin) - done)
    cdef Spot target = Spot(OUTPUT, block_offset(schedule.call, origin) + done)
    cdef Spot source = Spot(INPUT, done) if origin == schedule.call.rank else target
    cdef int owner = topology.machine_of[origin], count = topology.machines
    cdef int distance = (schedule.machine + count - owner) % count
    cdef int crossing = stage - hops_of(schedule)  # of the network
    cdef u64 landing = done if count == 1 else (  # ranks' displacements may differ
        kNoLanding if schedule.call.operation == ALLGATHERV else target.offset)
    if crossing < 0:
        if distance == 0:
            hand_round(
                schedule, stage, topology.local_rank_of[origin], source, target, nbytes, landing)
    elif crossing >= schedule.depth:
        if distance:
            hand_round(schedule, crossing - schedule.depth, rail, source, target, nbytes, landing)
    elif rail != schedule.local_rank:
        pass
    elif not schedule.is_chain:
        pass_down(schedule, schedule.depth - 1 - crossing, owner, source, target, nbytes)
    elif distance == crossing:
        add(schedule, SEND, member(topology, (schedule.machine + 1) % count, rail), source, nbytes)
    elif distance == crossing + 1:
        add(schedule, RECEIVE, member(topology, (schedule.machine + count - 1) % count, rail),
            target, nbytes)


cdef inline void place_own_block(Schedule schedule, u64 step) noexcept nogil:
    cdef const Call* call = schedule.call
    cdef u64 done = step * schedule.piece, own = block_bytes(call, call.rank)
    if not call.in_place and done < own:
        add_copy(schedule, Spot(INPUT, done), Spot(OUTPUT, block_offset(call, call.rank) + done),
                 min(schedule.piece, own - done))
