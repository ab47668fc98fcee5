# Message aggregation: short blocks cross the network in one message for each machine.
#
# A machine's leader keeps the blocks in its work space, machine by machine.

from ..._base.native cimport u64
from ..call.operation cimport Call, block_bytes, block_offset, has_own_counts, has_root
from .local_tree cimport Group, group_of, head_of, hops_of, local, next_group
from .moves cimport add, add_copy
from .schedule cimport INPUT, OUTPUT, RECEIVE, SEND, WORK, Act, Schedule, Spot
from .topology cimport machine_at, member, node_of, span_of


cdef enum:
    LONGEST_AGGREGATED = 8 << 10


cdef inline bint is_worth_aggregating(Schedule schedule) noexcept nogil:
    """In a personalized v-form, no rank knows the size of a machine's aggregate."""
    cdef const Call* call = schedule.call
    return (schedule.topology.machines > 1 and not has_own_counts(call.operation)
            and call.largest <= LONGEST_AGGREGATED and call.total <= schedule.limits.work_bytes)


cdef inline void place_blocks(Schedule schedule) noexcept nogil:
    cdef int index
    for index in range(schedule.call.size):
        schedule.places[index + 1] = schedule.places[index] + block_bytes(
            schedule.call, schedule.members[index])


cdef inline int leader(Schedule schedule, int machine) noexcept nogil:
    if has_root(schedule.call.operation) and machine == schedule.machine_of[schedule.call.root]:
        return schedule.call.root
    return member(&schedule.topology, machine, 0)


cdef inline bint leads(Schedule schedule) noexcept nogil:
    return leader(schedule, schedule.machine) == schedule.call.rank


cdef inline void move_aggregates(Schedule schedule, Act act, int partner, int first,
                                 int end) noexcept nogil:
    """Those of the machines from `first` up to `end`."""
    cdef u64 start = schedule.places[schedule.starts[first]]
    add(schedule, act, leader(schedule, partner), Spot(WORK, start),
        schedule.places[schedule.starts[end]] - start)


cdef inline void move_branch(Schedule schedule, Act act, int partner, int machine,
                             int level) noexcept nogil:
    """The aggregates that `machine` has collected when it comes to a level."""
    cdef int span = span_of(&schedule.topology, level)
    cdef int node = node_of(&schedule.topology, machine) & ~(span - 1)
    if span == 0:
        move_aggregates(schedule, act, partner, machine, machine + 1)
    else:
        move_aggregates(schedule, act, partner, machine_at(&schedule.topology, node, 0),
                        machine_at(&schedule.topology, node + span, 0))


cdef inline void move_own_aggregate(Schedule schedule, int hop, bint collects) noexcept nogil:
    """Between a machine's ranks and its leader."""
    cdef int leading = schedule.local_rank_of[leader(schedule, schedule.machine)]
    cdef Group group = group_of(schedule, schedule.local_rank)
    cdef int head = head_of(schedule, group, leading)
    if hop == (0 if collects else hops_of(schedule) - 1):
        move_blocks(schedule, group, head, collects)
    elif schedule.local_rank == leading:
        group = next_group(schedule, 0, leading)
        while group.first < group.end:
            move_group(schedule, RECEIVE if collects else SEND, head_of(schedule, group, leading),
                       group)
            group = next_group(schedule, group.end, leading)
    elif schedule.local_rank == head:
        move_group(schedule, SEND if collects else RECEIVE, leading, group)


cdef inline void move_group(Schedule schedule, Act act, int partner, Group group) noexcept nogil:
    cdef const u64* places = &schedule.places[schedule.starts[schedule.machine]]
    add(schedule, act, local(schedule, partner), Spot(WORK, places[group.first]),
        places[group.end] - places[group.first])


cdef inline void move_blocks(Schedule schedule, Group group, int head,
                             bint collects) noexcept nogil:
    """Between a group's ranks and its head. A root leaves its own block out."""
    cdef const Call* call = schedule.call
    cdef bint is_root = has_root(call.operation) and call.rank == call.root
    cdef Spot own = Spot(INPUT if collects else OUTPUT, 0), place
    cdef int start = schedule.starts[schedule.machine], index, rank
    if schedule.local_rank != head:
        add(schedule, SEND if collects else RECEIVE, local(schedule, head), own,
            block_bytes(call, call.rank))
        return
    for index in range(start + group.first, start + group.end):
        rank, place = schedule.members[index], Spot(WORK, schedule.places[index])
        if rank != call.rank:
            add(schedule, RECEIVE if collects else SEND, rank, place, block_bytes(call, rank))
        elif not is_root:
            add_copy(schedule, own if collects else place, place if collects else own,
                     block_bytes(call, rank))


cdef inline void unpack(Schedule schedule) noexcept nogil:
    cdef const Call* call = schedule.call
    cdef int index, rank
    for index in range(call.size if call.total else 0):
        rank = schedule.members[index]
        if rank != call.rank or not call.in_place:
            add_copy(schedule,
                     Spot(INPUT, 0) if rank == call.rank else Spot(WORK, schedule.places[index]),
                     Spot(OUTPUT, block_offset(call, rank)), block_bytes(call, rank))
