# How long a wait has gone without progress. Every timeout and every warning goes by one of these.

cdef struct StallTimer:
    double began  # or 0 while it is not running
    double read_at
    bint has_warned


cdef inline void restart(StallTimer* timer) noexcept nogil:
    timer.began = 0


cdef inline double stalled_for(StallTimer* timer, double time) noexcept nogil:
    """Read it several times a second. A longer gap means that this process was stopped, as a
    suspended job's peers are too, and does not count."""
    if timer.began == 0:
        timer.began, timer.has_warned = time, False
    else:
        timer.began += max(time - timer.read_at - 0.25, 0.0)
    timer.read_at = time
    return time - timer.began
