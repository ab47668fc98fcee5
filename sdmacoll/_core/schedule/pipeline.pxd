# How long data is cut into pieces.
#
# A pipeline step is a piece for each rail, and it reaches one stage further in each round. The
# ranks with local rank i are the leaders on rail i.

from ..._base.lines cimport CACHE_LINE
from ..._base.native cimport u64
from .schedule cimport WORK_BYTES, Limits


cdef enum:
    SHORTEST_PIECE = 256 << 10
    SHORTEST_STEP = 2 << 20  # each costs a round trip
    LONGEST_PIECE = 4 << 20
    STEPS = 8  # enough to keep the stages busy


cdef inline u64 how_many(u64 nbytes, u64 each) noexcept nogil:
    return 1 if nbytes <= each else (nbytes - 1) // each + 1


cdef inline Limits host_limits(int group_size) noexcept nogil:
    return Limits(WORK_BYTES, SHORTEST_PIECE, LONGEST_PIECE, SHORTEST_STEP, False, True, group_size)


cdef inline u64 piece_for(const Limits* limits, u64 nbytes, int rails) noexcept nogil:
    cdef u64 step = max(nbytes // STEPS, limits.shortest_step)
    if limits.uses_all_rails:
        step = min(step, nbytes)
    cdef u64 even = how_many(step, rails * CACHE_LINE) * CACHE_LINE
    return min(max(even, limits.shortest_piece), limits.longest_piece)
