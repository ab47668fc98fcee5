# A node-aware Alltoall, for blocks up to 1 KiB: gather to the leader, a pairwise exchange among the
# leaders, and scatter. Its work space is three times the machine's data.

from ..._base.native cimport u64
from ..call.operation cimport Call
from .aggregation cimport leader, leads
from .moves cimport add, add_copy
from .schedule cimport INPUT, OUTPUT, RECEIVE, SEND, WORK, Schedule, Spot
from .topology cimport Topology, member, population


cdef enum:
    LONGEST_TRANSPOSED = 1 << 10


cdef inline bint is_worth_transposing(Schedule schedule) noexcept nogil:
    cdef u64 widest = schedule.topology.widest
    return (schedule.limits.transposes and widest > 1
            and schedule.call.largest <= LONGEST_TRANSPOSED
            and 3 * widest * schedule.call.total <= schedule.limits.work_bytes)


cdef inline void transpose(Schedule schedule, int stage) noexcept nogil:
    """An Alltoall. The work space has three tables: a row for each on-node rank, then what goes to
    each machine, then what comes from each. The last two go by receiver, and then by sender."""
    cdef const Topology* topology = &schedule.topology
    cdef const Call* call = schedule.call
    cdef int count = population(topology, schedule.machine), distance, other, local, rank
    cdef u64 block = call.largest, table = count * call.total
    if not leads(schedule):
        if stage != 1:
            add(schedule, RECEIVE if stage else SEND, leader(schedule, schedule.machine),
                Spot(OUTPUT if stage else INPUT, 0), call.total)
        return
    for local in range(count if stage else 0):
        for rank in range(call.size):
            if stage == 1:
                add_copy(schedule,
                         Spot(WORK if local else INPUT, local * call.total + rank * block),
                         Spot(WORK, table + block * outgoing_index(schedule, local, rank)), block)
            else:
                add_copy(schedule,
                         Spot(WORK, table + block * incoming_index(schedule, local, rank)),
                         Spot(WORK if local else OUTPUT, local * call.total + rank * block), block)
    for local in range(1, count if stage != 1 else 0):
        add(schedule, SEND if stage else RECEIVE, member(topology, schedule.machine, local),
            Spot(WORK, local * call.total), call.total)
    for distance in range(1, topology.machines if stage == 1 else 0):
        other = (schedule.machine + topology.machines - distance) % topology.machines
        add(schedule, RECEIVE, leader(schedule, other),
            Spot(WORK, 2 * table + block * count * topology.starts[other]),
            block * count * population(topology, other))
        other = (schedule.machine + distance) % topology.machines
        add(schedule, SEND, leader(schedule, other),
            Spot(WORK, table + block * count * topology.starts[other]),
            block * count * population(topology, other))


cdef inline u64 outgoing_index(Schedule schedule, int local, int receiver) noexcept nogil:
    cdef u64 row = schedule.starts[schedule.machine_of[receiver]] + schedule.local_rank_of[receiver]
    return row * population(&schedule.topology, schedule.machine) + local


cdef inline u64 incoming_index(Schedule schedule, int local, int sender) noexcept nogil:
    """From the start of the second table, where blocks between on-node ranks stay."""
    cdef const Topology* topology = &schedule.topology
    cdef int other = topology.machine_of[sender]
    cdef u64 count = population(topology, schedule.machine)
    cdef u64 index = (count * topology.starts[other] + local * population(topology, other)
                      + topology.local_rank_of[sender])
    return index if other == schedule.machine else index + count * topology.size
