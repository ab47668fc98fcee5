# Chooses between two routes by timing them.
#
# For ordinary arrays, staging is up to twice as fast as the kernel's copies between cores that
# share a cache, and half as fast between others. Ranks move, and a virtual machine hides where they
# are. The kernel's speed also depends on the arrays' alignment. The result is the same either way.

from .._base.native cimport u64
from .._memory.arenas cimport leading_zeros
from .planner cimport ALLGATHER, ALLTOALL, REDUCE, Operation


cdef enum:
    STAGE_IT = 64  # an offer, by which rank 0 chooses staging for an Allgather or Alltoall
    TRIED_OPERATIONS = 5
    FIRST_TRIALS = 4
    TRIAL_EVERY = 64
    TRIAL_CALLS = 2  # since the first finds the caches as the other route left them


# For one operation, and sizes within a factor of two.
cdef struct Trials:
    u64 calls
    float cost[2]  # seconds for a byte


cdef inline int row_of(Operation operation) noexcept nogil:
    if operation == ALLGATHER:
        return 0
    return 1 if operation == ALLTOALL else 2 + <int>operation - <int>REDUCE


cdef inline int size_class(u64 nbytes) noexcept nogil:
    return 63 - leading_zeros(nbytes)


cdef inline bint takes_second(Trials* trials) noexcept nogil:
    trials.calls += 1
    if trials.calls <= FIRST_TRIALS:
        return trials.calls % 2 == 0
    return (trials.cost[1] < trials.cost[0]) != (trials.calls % TRIAL_EVERY < TRIAL_CALLS)


cdef inline void record(Trials* trials, bint second, float cost) noexcept nogil:
    """A slow call may be an accident, but a fast one cannot be."""
    cdef float* known = &trials.cost[<int>second]
    known[0] = cost if known[0] == 0 or cost < known[0] else min(cost, known[0] * 1.125)
