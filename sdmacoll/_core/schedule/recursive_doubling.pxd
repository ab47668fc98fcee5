# Recursive doubling among the leaders, for Barrier and for Allgather(v) of blocks up to 8 KiB.
#
# See Thakur, Rabenseifner and Gropp, "Optimization of Collective Communication Operations in MPICH"
# (2005). Its work space is the whole result.

from .aggregation cimport (
    leads, move_aggregates, move_branch, move_own_aggregate, place_blocks, unpack)
from .local_tree cimport hand_round, hops_of
from .schedule cimport RECEIVE, SEND, WORK, Act, Schedule, Spot, kNoLanding
from .topology cimport NOBODY, Edge, Topology, edge_of, span_of


cdef inline void begin_recursive_doubling(Schedule schedule) noexcept nogil:
    schedule.hears_all, schedule.rounds = True, schedule.topology.levels + 2 * hops_of(schedule) + 2
    place_blocks(schedule)


cdef inline void allgather(Schedule schedule, int stage) noexcept nogil:
    """The leaders double what they have at each level. Without bytes, it is a barrier."""
    cdef const Topology* topology = &schedule.topology
    cdef int machine = schedule.machine, levels = topology.levels
    cdef int hops = hops_of(schedule), level = stage - hops
    cdef Edge edge
    cdef Act act
    if level < 0:
        move_own_aggregate(schedule, stage, True)
    elif level > levels + hops:
        unpack(schedule)
    elif level > levels:
        hand_round(schedule, level - levels - 1, 0, Spot(WORK, 0), Spot(WORK, 0),
                   schedule.call.total, kNoLanding)
    elif not leads(schedule):
        pass
    elif level < levels:
        edge = edge_of(topology, machine, level, 0, True)
        if edge.partner != NOBODY and edge.is_parent:
            move_branch(schedule, RECEIVE, edge.partner, edge.partner, level)
        if edge.partner != NOBODY and (not edge.is_parent or span_of(topology, level)):
            move_branch(schedule, SEND, edge.partner, machine, level)
    elif machine < 2 * topology.pairs:
        act = RECEIVE if machine & 1 else SEND
        move_aggregates(schedule, act, machine ^ 1, 0, machine | 1)
        if schedule.call.total:
            move_aggregates(schedule, act, machine ^ 1, (machine | 1) + 1, topology.machines)
