# Recursive doubling among the leaders, for Barrier and for Allgather(v) of blocks up to 8 KiB.
#
# See Thakur, Rabenseifner and Gropp, "Optimization of Collective Communication Operations in MPICH"
# (2005). Its work space is the whole result.

from .aggregation cimport (
    leads, move_aggregates, move_branch, move_own_aggregate, place_blocks, unpack)
from .moves cimport hand_round
from .schedule cimport RECEIVE, SEND, WORK, Act, Schedule, Spot, kNoLanding
from .topology cimport NOBODY, Edge, Topology, edge_of, span_of


cdef inline void begin_recursive_doubling(Schedule schedule) noexcept nogil:
    schedule.hears_all, schedule.rounds = True, schedule.topology.levels + 4
    place_blocks(schedule)


cdef inline void allgather(Schedule schedule, int stage) noexcept nogil:
    """The leaders double what they have at each level. Without bytes, it is a barrier."""
    cdef const Topology* topology = &schedule.topology
    cdef int machine = schedule.machine, levels = topology.levels
    cdef Edge edge
    cdef Act act
    if stage == 0:
        move_own_aggregate(schedule, True)
    elif stage == levels + 2:
        hand_round(schedule, 0, Spot(WORK, 0), Spot(WORK, 0), schedule.call.total, kNoLanding)
    elif stage == levels + 3:
        unpack(schedule)
    elif not leads(schedule):
        pass
    elif stage <= levels:
        edge = edge_of(topology, machine, stage - 1, 0, True)
        if edge.partner != NOBODY and edge.is_parent:
            move_branch(schedule, RECEIVE, edge.partner, edge.partner, stage - 1)
        if edge.partner != NOBODY and (not edge.is_parent or span_of(topology, stage - 1)):
            move_branch(schedule, SEND, edge.partner, machine, stage - 1)
    elif machine < 2 * topology.pairs:
        act = RECEIVE if machine & 1 else SEND
        move_aggregates(schedule, act, machine ^ 1, 0, machine | 1)
        if schedule.call.total:
            move_aggregates(schedule, act, machine ^ 1, (machine | 1) + 1, topology.machines)
