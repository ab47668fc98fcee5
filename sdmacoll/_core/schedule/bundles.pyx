"""The rounds of calls with short blocks, which cross the network in one message for each machine.

One rank of a machine speaks for it, and keeps the blocks in its work space, machine by machine.
"""

from ..._base.native cimport u64
from ..call.operation cimport ALLTOALL, GATHER, SCATTER, Call, block_bytes, block_offset, has_root
from .moves cimport add, add_copy, hand_round
from .schedule cimport INPUT, OUTPUT, RECEIVE, SEND, WORK, Act, Spot
from .topology cimport (
    NOBODY, Edge, Topology, edge_of, machine_at, member, node_of, population, span_of)


cdef void bundle(Schedule schedule, int stage) noexcept nogil:
    if schedule.call.operation == GATHER:
        gather(schedule, stage)
    elif schedule.call.operation == SCATTER:
        scatter(schedule, stage)
    elif schedule.call.operation == ALLTOALL:
        transpose(schedule, stage)
    else:
        allgather(schedule, stage)


cdef inline int speaker(Schedule schedule, int machine) noexcept nogil:
    if has_root(schedule.call.operation) and machine == schedule.machine_of[schedule.call.root]:
        return schedule.call.root
    return member(&schedule.topology, machine, 0)


cdef inline bint speaks(Schedule schedule) noexcept nogil:
    return speaker(schedule, schedule.machine) == schedule.call.rank


cdef inline void move_bundles(Schedule schedule, Act act, int partner, int first,
                              int end) noexcept nogil:
    """Those of the machines from `first` up to `end`."""
    cdef u64 start = schedule.places[schedule.starts[first]]
    add(schedule, act, speaker(schedule, partner), Spot(WORK, start),
        schedule.places[schedule.starts[end]] - start)


cdef inline void move_branch(Schedule schedule, Act act, int partner, int machine,
                             int level) noexcept nogil:
    """The bundles that `machine` has collected when it comes to a level."""
    cdef int span = span_of(&schedule.topology, level)
    cdef int node = node_of(&schedule.topology, machine) & ~(span - 1)
    if span == 0:
        move_bundles(schedule, act, partner, machine, machine + 1)
    else:
        move_bundles(schedule, act, partner, machine_at(&schedule.topology, node, 0),
                     machine_at(&schedule.topology, node + span, 0))


cdef void move_own_bundle(Schedule schedule, bint collects) noexcept nogil:
    """Between a machine's ranks and its speaker. A root leaves its own block out."""
    cdef const Call* call = schedule.call
    cdef bint is_root = has_root(call.operation) and call.rank == call.root
    cdef Spot own = Spot(INPUT if collects else OUTPUT, 0), place
    cdef int index, rank
    if not speaks(schedule):
        add(schedule, SEND if collects else RECEIVE, speaker(schedule, schedule.machine), own,
            block_bytes(call, call.rank))
        return
    for index in range(schedule.starts[schedule.machine], schedule.starts[schedule.machine + 1]):
        rank, place = schedule.members[index], Spot(WORK, schedule.places[index])
        if rank != call.rank:
            add(schedule, RECEIVE if collects else SEND, rank, place, block_bytes(call, rank))
        elif not is_root:
            add_copy(schedule, own if collects else place, place if collects else own,
                     block_bytes(call, rank))


cdef void unpack(Schedule schedule) noexcept nogil:
    cdef const Call* call = schedule.call
    cdef int index, rank
    for index in range(call.size if call.total else 0):
        rank = schedule.members[index]
        if rank != call.rank or not call.in_place:
            add_copy(schedule,
                     Spot(INPUT, 0) if rank == call.rank else Spot(WORK, schedule.places[index]),
                     Spot(OUTPUT, block_offset(call, rank)), block_bytes(call, rank))


cdef void allgather(Schedule schedule, int stage) noexcept nogil:
    """The speakers double what they have at each level. Without bytes, it is a barrier."""
    cdef const Topology* topology = &schedule.topology
    cdef int machine = schedule.machine, levels = topology.levels
    cdef Edge edge
    cdef Act act
    if stage == 0:
        move_own_bundle(schedule, True)
    elif stage == levels + 2:
        hand_round(schedule, 0, Spot(WORK, 0), Spot(WORK, 0), schedule.call.total)
    elif stage == levels + 3:
        unpack(schedule)
    elif not speaks(schedule):
        pass
    elif stage <= levels:
        edge = edge_of(topology, machine, stage - 1, 0, True)
        if edge.partner != NOBODY and edge.is_parent:
            move_branch(schedule, RECEIVE, edge.partner, edge.partner, stage - 1)
        if edge.partner != NOBODY and (not edge.is_parent or span_of(topology, stage - 1)):
            move_branch(schedule, SEND, edge.partner, machine, stage - 1)
    elif machine < 2 * topology.pairs:
        act = RECEIVE if machine & 1 else SEND
        move_bundles(schedule, act, machine ^ 1, 0, machine | 1)
        if schedule.call.total:
            move_bundles(schedule, act, machine ^ 1, (machine | 1) + 1, topology.machines)


cdef inline void cross_level(Schedule schedule, int level, bint upwards) noexcept nogil:
    cdef Edge edge = edge_of(&schedule.topology, schedule.machine, level,
                             schedule.machine_of[schedule.call.root], False)
    if edge.partner != NOBODY and speaks(schedule):
        move_branch(schedule, RECEIVE if edge.is_parent == upwards else SEND, edge.partner,
                    edge.partner if edge.is_parent else schedule.machine, level)


cdef void gather(Schedule schedule, int stage) noexcept nogil:
    if stage == 0:
        move_own_bundle(schedule, True)
    elif stage <= schedule.topology.levels:
        cross_level(schedule, stage - 1, True)
    elif schedule.call.rank == schedule.call.root:
        unpack(schedule)


cdef void scatter(Schedule schedule, int stage) noexcept nogil:
    cdef const Call* call = schedule.call
    cdef int index, rank
    if stage > schedule.topology.levels:
        move_own_bundle(schedule, False)
    elif stage:
        cross_level(schedule, schedule.topology.levels - stage, False)
    elif call.rank == call.root:
        for index in range(call.size):
            rank = schedule.members[index]
            if rank != call.rank or not call.in_place:
                add_copy(
                    schedule, Spot(INPUT, block_offset(call, rank)),
                    Spot(OUTPUT, 0) if rank == call.rank else Spot(WORK, schedule.places[index]),
                    call.largest)


cdef void transpose(Schedule schedule, int stage) noexcept nogil:
    """An Alltoall. The work space has three tables: a row for each near rank, then what goes to
    each machine, then what comes from each. The last two go by receiver, and then by sender."""
    cdef const Topology* topology = &schedule.topology
    cdef const Call* call = schedule.call
    cdef int count = population(topology, schedule.machine), distance, other, seat, rank
    cdef u64 block = call.largest, table = count * call.total
    if not speaks(schedule):
        if stage != 1:
            add(schedule, RECEIVE if stage else SEND, speaker(schedule, schedule.machine),
                Spot(OUTPUT if stage else INPUT, 0), call.total)
        return
    for seat in range(count if stage else 0):
        for rank in range(call.size):
            if stage == 1:
                add_copy(schedule, Spot(WORK if seat else INPUT, seat * call.total + rank * block),
                         Spot(WORK, table + block * outgoing_index(schedule, seat, rank)), block)
            else:
                add_copy(schedule, Spot(WORK, table + block * incoming_index(schedule, seat, rank)),
                         Spot(WORK if seat else OUTPUT, seat * call.total + rank * block), block)
    for seat in range(1, count if stage != 1 else 0):
        add(schedule, SEND if stage else RECEIVE, member(topology, schedule.machine, seat),
            Spot(WORK, seat * call.total), call.total)
    for distance in range(1, topology.machines if stage == 1 else 0):
        other = (schedule.machine + topology.machines - distance) % topology.machines
        add(schedule, RECEIVE, speaker(schedule, other),
            Spot(WORK, 2 * table + block * count * topology.starts[other]),
            block * count * population(topology, other))
        other = (schedule.machine + distance) % topology.machines
        add(schedule, SEND, speaker(schedule, other),
            Spot(WORK, table + block * count * topology.starts[other]),
            block * count * population(topology, other))


cdef inline u64 outgoing_index(Schedule schedule, int seat, int receiver) noexcept nogil:
    cdef u64 row = schedule.starts[schedule.machine_of[receiver]] + schedule.seat_of[receiver]
    return row * population(&schedule.topology, schedule.machine) + seat


cdef inline u64 incoming_index(Schedule schedule, int seat, int sender) noexcept nogil:
    """From the start of the second table, where blocks between near ranks stay."""
    cdef const Topology* topology = &schedule.topology
    cdef int other = topology.machine_of[sender]
    cdef u64 count = population(topology, schedule.machine)
    cdef u64 index = (count * topology.starts[other] + seat * population(topology, other)
                      + topology.seat_of[sender])
    return index if other == schedule.machine else index + count * topology.size
