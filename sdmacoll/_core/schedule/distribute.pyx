"""The rounds of the calls that move blocks one by one."""

from ..call.operation cimport (
    ALLTOALL, ALLTOALLV, BCAST, GATHER, GATHERV, Call, block_bytes, block_offset, received_bytes,
    received_offset, sent_bytes, sent_offset)
from .moves cimport add, add_copy, hand_round, pass_down
from .schedule cimport INPUT, OUTPUT, RECEIVE, SEND, Spot
from .topology cimport Topology, member


cdef void spread(Schedule schedule, u64 wave, int stage) noexcept nogil:
    """Bcast deals its pieces to the rails, and Allgather its blocks."""
    cdef const Call* call = schedule.call
    cdef int rail, rank
    if call.operation == BCAST:
        for rail in range(schedule.rails):
            if wave * schedule.rails + rail < schedule.pieces:
                spread_piece(schedule, call.root, wave * schedule.rails + rail, rail, stage)
        return
    for rank in range(call.size):
        if wave * schedule.piece < block_bytes(call, rank):
            spread_piece(schedule, rank, wave,
                         schedule.topology.seat_of[rank] % schedule.topology.rails, stage)


cdef inline void spread_piece(Schedule schedule, int origin, u64 piece, int rail,
                              int stage) noexcept nogil:
    cdef const Topology* topology = &schedule.topology
    cdef u64 done = piece * schedule.piece
    cdef u64 nbytes = min(schedule.piece, block_bytes(schedule.call, origin) - done)
    cdef Spot target = Spot(OUTPUT, block_offset(schedule.call, origin) + done)
    cdef Spot source = Spot(INPUT, done) if origin == schedule.call.rank else target
    cdef int owner = topology.machine_of[origin], count = topology.machines
    cdef int hops = (schedule.machine + count - owner) % count
    if stage == 0:
        if hops == 0:
            hand_round(schedule, topology.seat_of[origin], source, target, nbytes)
    elif stage > schedule.depth:
        if hops:
            hand_round(schedule, rail, source, target, nbytes)
    elif rail != schedule.seat:
        pass
    elif not schedule.is_chain:
        pass_down(schedule, schedule.depth - stage, owner, source, target, nbytes)
    elif hops == stage - 1:
        add(schedule, SEND, member(topology, (schedule.machine + 1) % count, rail), source, nbytes)
    elif hops == stage:
        add(schedule, RECEIVE, member(topology, (schedule.machine + count - 1) % count, rail),
            target, nbytes)


cdef void place_own_block(Schedule schedule, u64 wave) noexcept nogil:
    cdef const Call* call = schedule.call
    cdef u64 done = wave * schedule.piece, own = block_bytes(call, call.rank)
    if not call.in_place and done < own:
        add_copy(schedule, Spot(INPUT, done), Spot(OUTPUT, block_offset(call, call.rank) + done),
                 min(schedule.piece, own - done))


cdef void exchange_pairwise(Schedule schedule) noexcept nogil:
    """Each block goes straight to its one receiver. Even an empty one does, which checks counts."""
    cdef const Call* call = schedule.call
    cdef bint to_all = call.operation == ALLTOALL or call.operation == ALLTOALLV
    cdef bint gathers = call.operation == GATHER or call.operation == GATHERV
    cdef int distance, peer
    for distance in range(1, call.size):
        peer = (call.rank + call.size - distance) % call.size
        if to_all or call.root == (call.rank if gathers else peer):
            add(schedule, RECEIVE, peer, Spot(OUTPUT, received_offset(call, peer)),
                received_bytes(call, peer))
        peer = (call.rank + distance) % call.size
        if to_all or call.root == (peer if gathers else call.rank):
            add(schedule, SEND, peer, Spot(INPUT, sent_offset(call, peer)), sent_bytes(call, peer))
    if not call.in_place and (to_all or call.root == call.rank):
        add_copy(schedule, Spot(INPUT, sent_offset(call, call.rank)),
                 Spot(OUTPUT, received_offset(call, call.rank)), sent_bytes(call, call.rank))
