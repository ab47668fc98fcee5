"""Guesses from how the program ended its last requests how it will end the next.

Waking a thread costs as much as many small calls, so it should happen only where it pays. A wrong
guess costs time and nothing else: the progress thread finds any work at its next tick.

A burst is the requests that are started between two retirements. Open MPI's own Waitall cannot
drive our queues, so where it is the habit, the last start of a burst busy-polls to finish short
work.
"""

from ..._base.native cimport load_system, store_system
from .clock cimport now

cdef double PROMPT = 30e-6  # a Wait this soon after a start left no time for overlap
cdef int MOST_FAILURES = 7

# All are written with the GIL.
cdef u64 by_mpi_last = False
cdef bint overlaps = True
cdef bint is_starting = False
cdef double started = 0
cdef u64 burst = 0, last_burst = 0
cdef int failures = 0, skips = 0  # of busy-polling: in a row, and left before the next try


cdef void note_start() noexcept:
    global burst, is_starting
    burst += 1
    is_starting = True


cdef void note_return() noexcept:
    global is_starting, started
    if is_starting:
        is_starting, started = False, now()


cdef void note_retirement(bint by_mpi) noexcept:
    """The program waits for a request, or an MPI that cannot drive queues has retired one."""
    global burst, last_burst, overlaps
    store_system(&by_mpi_last, by_mpi)
    if burst:
        burst, last_burst = 0, burst
        overlaps = now() - started > PROMPT


cdef bint mpi_retires() noexcept nogil:
    return load_system(&by_mpi_last)


cdef bint is_worth_waking(u64 nbytes) noexcept:
    if by_mpi_last:
        return not 0 < burst < last_burst or nbytes >= WORTH_A_THREAD
    return overlaps and nbytes >= WORTH_A_THREAD


cdef bint should_busy_poll() noexcept:
    global skips
    if not by_mpi_last or burst != last_burst:
        return False
    skips = max(skips - 1, 0)
    return skips == 0


cdef void note_busy_poll(bint succeeded) noexcept:
    global failures, skips
    failures = 0 if succeeded else min(failures + 1, MOST_FAILURES)
    skips = (1 << failures) // 2
