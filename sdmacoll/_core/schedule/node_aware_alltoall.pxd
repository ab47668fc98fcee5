# A node-aware Alltoall, for blocks up to 1 KiB: gather to the leader, a pairwise exchange among the
# leaders, and scatter. Its work space is three times the machine's data.

from ..._base.native cimport u64
from ..call.operation cimport Call
from .aggregation cimport speaker, speaks
from .moves cimport add, add_copy
from .schedule cimport INPUT, OUTPUT, RECEIVE, SEND, WORK, WORK_BYTES, Schedule, Spot
from .topology cimport Topology, member, population


cdef enum:
    LONGEST_TRANSPOSED = 1 << 10


cdef inline bint is_worth_transposing(Schedule schedule) noexcept nogil:
    return (schedule.topology.widest > 1 and schedule.call.largest <= LONGEST_TRANSPOSED
            and 3 * schedule.topology.widest * schedule.call.total <= WORK_BYTES)


cdef inline void transpose(Schedule schedule, int stage) noexcept nogil:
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
