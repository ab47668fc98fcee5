# A binomial tree of the leaders, for Gather and Scatter of blocks up to 8 KiB.
#
# Its work space is the root's whole buffer.

from ..call.operation cimport Call, block_offset
from .aggregation cimport leads, move_branch, move_own_aggregate, place_blocks, unpack
from .local_tree cimport hops_of
from .moves cimport add_copy
from .schedule cimport INPUT, OUTPUT, RECEIVE, SEND, WORK, Schedule, Spot
from .topology cimport NOBODY, Edge, edge_of


cdef inline void begin_binomial_tree(Schedule schedule) noexcept nogil:
    schedule.hears_all, schedule.rounds = False, schedule.topology.levels + hops_of(schedule) + 1
    place_blocks(schedule)


cdef inline void cross_level(Schedule schedule, int level, bint upwards) noexcept nogil:
    cdef Edge edge = edge_of(&schedule.topology, schedule.machine, level,
                             schedule.machine_of[schedule.call.root], False)
    if edge.partner != NOBODY and leads(schedule):
        move_branch(schedule, RECEIVE if edge.is_parent == upwards else SEND, edge.partner,
                    edge.partner if edge.is_parent else schedule.machine, level)


cdef inline void gather(Schedule schedule, int stage) noexcept nogil:
    cdef int level = stage - hops_of(schedule)
    if level < 0:
        move_own_aggregate(schedule, stage, True)
    elif level < schedule.topology.levels:
        cross_level(schedule, level, True)
    elif schedule.call.rank == schedule.call.root:
        unpack(schedule)


cdef inline void scatter(Schedule schedule, int stage) noexcept nogil:
    cdef const Call* call = schedule.call
    cdef int index, rank
    if stage > schedule.topology.levels:
        move_own_aggregate(schedule, stage - schedule.topology.levels - 1, False)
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
