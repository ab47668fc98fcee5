# Helpers that write a round.

from ..._base.native cimport u64
from .schedule cimport COPY, OPERAND, RECEIVE, SEND, Act, Move, Schedule, Spot, kNoLanding
from .topology cimport NOBODY, Edge, edge_of, member


cdef inline Move* add(Schedule schedule, Act act, int peer, Spot spot, u64 nbytes) noexcept nogil:
    schedule.moves.push_back(Move(act, peer, spot, nbytes, False, False, False, kNoLanding))
    return &schedule.moves.back()


cdef inline void add_operand_receive(Schedule schedule, int peer, Spot spot,
                                     u64 nbytes) noexcept nogil:
    add(schedule, RECEIVE, peer, spot, nbytes).is_operand = True


cdef inline void add_copy(Schedule schedule, Spot source, Spot target, u64 nbytes) noexcept nogil:
    if nbytes:
        add(schedule, OPERAND, NOBODY, source, nbytes)
        add(schedule, COPY, NOBODY, target, nbytes)


cdef inline void pass_down(Schedule schedule, int level, int owner, Spot source, Spot target,
                           u64 nbytes) noexcept nogil:
    """One level of a tree, on this rank's rail."""
    cdef Edge edge = edge_of(&schedule.topology, schedule.machine, level, owner, False)
    if edge.partner != NOBODY:
        add(schedule, SEND if edge.is_parent else RECEIVE,
            member(&schedule.topology, edge.partner, schedule.local_rank),
            source if edge.is_parent else target, nbytes)
