"""The rounds of the calls that move bytes unchanged."""

from ..planner cimport (
    ALLTOALL, ALLTOALLV, BCAST, GATHER, GATHERV, Call, block_bytes, block_offset, received_bytes,
    received_offset, sent_bytes, sent_offset)
from .moves cimport add, add_copy, hand_round, pass_down
from .schedule cimport INPUT, OUTPUT, RECEIVE, SEND, WORK, Act, Spot
from .topology cimport (
    NOBODY, Edge, Topology, edge_of, machine_at, member, node_of, population, span_of)


cdef inline void move_bundles(Schedule schedule, Act act, int partner, int first,
                              int end) noexcept nogil:
    """Those of the machines from `first` up to `end`."""
    cdef const Topology* topology = &schedule.topology
    cdef u64 start = schedule.places[topology.starts[first]]
    add(schedule, act, member(topology, partner, 0), Spot(WORK, start),
        schedule.places[topology.starts[end]] - start)


cdef inline void move_group(Schedule schedule, Act act, int partner, int machine,
                            int span) noexcept nogil:
    """The bundles of the `span` nodes that a machine is among."""
    cdef int node = node_of(&schedule.topology, machine) & ~(span - 1)
    move_bundles(schedule, act, partner, machine_at(&schedule.topology, node, 0),
                 machine_at(&schedule.topology, node + span, 0))


cdef void bundle(Schedule schedule, int stage) noexcept nogil:
    """Each machine's first rank collects its blocks, and these ranks double what they have at each
    level. Without bytes, it is a barrier."""
    cdef const Topology* topology = &schedule.topology
    cdef const Call* call = schedule.call
    cdef int machine = schedule.machine, levels = topology.levels, index, rank, child
    cdef Edge edge
    cdef Act act
    if stage == 0:
        collect_bundle(schedule)
    elif stage == levels + 2:
        hand_round(schedule, 0, Spot(WORK, 0), Spot(WORK, 0), call.total)
    elif stage == levels + 3:
        for index in range(call.size if call.total else 0):
            rank = topology.members[index]
            if rank != call.rank or not call.in_place:
                add_copy(schedule, Spot(WORK, schedule.places[index]),
                         Spot(OUTPUT, block_offset(call, rank)), block_bytes(call, rank))
    elif schedule.seat:
        pass
    elif stage <= levels:
        edge = edge_of(topology, machine, stage - 1, 0, True)
        if edge.partner == NOBODY:
            pass
        elif span_of(topology, stage - 1):
            move_group(schedule, RECEIVE, edge.partner, edge.partner, span_of(topology, stage - 1))
            move_group(schedule, SEND, edge.partner, machine, span_of(topology, stage - 1))
        else:
            move_bundles(schedule, RECEIVE if edge.is_parent else SEND, edge.partner, machine | 1,
                         (machine | 1) + 1)
    elif machine < 2 * topology.pairs:
        act, child = RECEIVE if machine & 1 else SEND, machine | 1
        move_bundles(schedule, act, machine ^ 1, 0, child)
        if call.total:
            move_bundles(schedule, act, machine ^ 1, child + 1, topology.machines)


cdef void collect_bundle(Schedule schedule) noexcept nogil:
    cdef const Topology* topology = &schedule.topology
    cdef const Call* call = schedule.call
    cdef int first = topology.starts[schedule.machine], index
    cdef u64 own = block_bytes(call, call.rank)
    if schedule.seat:
        add(schedule, SEND, topology.members[first], Spot(INPUT, 0), own)
        return
    for index in range(first + 1, first + population(topology, schedule.machine)):
        add(schedule, RECEIVE, topology.members[index], Spot(WORK, schedule.places[index]),
            block_bytes(call, topology.members[index]))
    add_copy(schedule, Spot(INPUT, 0), Spot(WORK, schedule.places[first]), own)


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
