from ..._base.native cimport u64
from .clock cimport ticks


# In ticks, and written with the GIL.
cdef struct Pacing:
    u64 called_at
    u64 drained_at
    u64 longest_gap  # between the calls of a hot loop


cdef enum:
    GAPS_PER_DRAIN = 32

cdef Pacing pacing

cdef double advance_mpi(bint is_cold) noexcept nogil
cdef void drain_mpi() noexcept


cdef inline void drain_mpi_if_due() noexcept:
    """For the end of a call, which may not have waited at all. A hot loop drains now and then."""
    cdef u64 time = ticks(), gap = time - pacing.called_at
    pacing.called_at = time
    if gap > pacing.longest_gap or time - pacing.drained_at > GAPS_PER_DRAIN * pacing.longest_gap:
        drain_mpi()
