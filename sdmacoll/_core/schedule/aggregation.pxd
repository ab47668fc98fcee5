# Message aggregation: short blocks cross the network in one message for each machine.
#
# A machine's leader keeps the blocks in its work space, machine by machine.

from ..._base.native cimport u64
from ..call.operation cimport Call, block_bytes, block_offset, has_own_counts, has_root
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


cdef inline void move_own_aggregate(Schedule schedule, bint collects) noexcept nogil:
    """Between a machine's ranks and its leader. A root leaves its own block out."""
    cdef const Call* call = schedule.call
    cdef bint is_root = has_root(call.operation) and call.rank == call.root
    cdef Spot own = Spot(INPUT if collects else OUTPUT, 0), place
    cdef int index, rank
    if not leads(schedule):
        add(schedule, SEND if collects else RECEIVE, leader(schedule, schedule.machine), own,
            block_bytes(call, call.rank))
        return
    for index in range(schedule.starts[schedule.machine], schedule.starts[schedule.machine + 1]):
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
