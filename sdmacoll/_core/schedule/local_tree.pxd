# A two-level tree within a machine, so that no rank has a message for each of a hundred others.
#
# Consecutive local ranks form groups, since launchers put those on one L3 cache. In each group one
# rank, its head, stands between the others and the machine's leader. Different leaders have
# different heads. A call without groups has one hop, and the machine is its only group.

from ..._base.native cimport u64
from .moves cimport add
from .schedule cimport RECEIVE, SEND, Schedule, Spot
from .topology cimport member, population


cdef struct Group:  # of local ranks
    int first
    int end


cdef inline int hops_of(Schedule schedule) noexcept nogil:
    return 2 if schedule.group_size else 1


cdef inline int local(Schedule schedule, int local_rank) noexcept nogil:
    return member(&schedule.topology, schedule.machine, local_rank)


cdef inline Group group_of(Schedule schedule, int local_rank) noexcept nogil:
    """The last takes the ranks that are left over. Beyond it, the group is empty."""
    cdef int size = schedule.group_size, ranks = population(&schedule.topology, schedule.machine)
    if local_rank >= ranks:
        return Group(ranks, ranks)
    if size == 0 or ranks < size:
        return Group(0, ranks)
    cdef int first = min(local_rank // size, ranks // size - 1) * size
    return Group(first, first + size if first + 2 * size <= ranks else ranks)


cdef inline int head_of(Schedule schedule, Group group, int leader) noexcept nogil:
    if group.first <= leader < group.end:
        return leader
    return group.first + leader % schedule.group_size


cdef inline Group next_group(Schedule schedule, int start, int leader) noexcept nogil:
    """The one at `start`, passing over the leader's own."""
    cdef Group group = group_of(schedule, start)
    return group_of(schedule, group.end) if group.first <= leader < group.end else group


cdef inline void hand_round(Schedule schedule, int hop, int leader, Spot source, Spot target,
                            u64 nbytes, u64 landing) noexcept nogil:
    """From one rank of this machine to the others."""
    cdef Group group = group_of(schedule, schedule.local_rank)
    cdef int head = head_of(schedule, group, leader), other
    if hop == hops_of(schedule) - 1:
        if schedule.local_rank != head:
            add(schedule, RECEIVE, local(schedule, head), target, nbytes).landing = landing
            return
        for other in range(group.first, group.end):
            if other != head:
                add(schedule, SEND, local(schedule, other), source if head == leader else target,
                    nbytes).landing = landing
    elif schedule.local_rank == leader:
        group = next_group(schedule, 0, leader)
        while group.first < group.end:
            add(schedule, SEND, local(schedule, head_of(schedule, group, leader)), source, nbytes)
            group = next_group(schedule, group.end, leader)
    elif schedule.local_rank == head:
        add(schedule, RECEIVE, local(schedule, leader), target, nbytes)
