from ..._base.native cimport Bell, Condition, holds, pause_cpu
from .timer cimport StallTimer


cdef enum Sign:
    STILL
    MOVING  # something was done, so look again at once
    OVER


cdef class Stall:
    cdef Condition need
    cdef Bell* bell    # rung when it is worth looking again; NULL if only MPI can tell
    cdef bint polls    # it also waits for a GPU, which rings no bell
    cdef double spin_seconds  # after each sign of movement
    cdef StallTimer timer  # it starts when the wait stops spinning
    cdef double mpi_busy_at  # when MPI last had work
    cdef double polls_until  # for more of it
    cdef double urgency      # grows with that work, and fades with each nap

    cdef Sign look(self) noexcept nogil
    cdef bint help_out(self, bint stays_awake) noexcept nogil
    cdef bint is_intra_node(self) noexcept nogil
    cdef double nap(self, double waited) noexcept nogil
    cdef bint is_over(self) except -1
    cdef bint has_moved(self) noexcept
    cdef bint is_writing(self) noexcept
    cdef int run_handlers(self) except -1
    cdef int check(self) except -1
    cdef str explain(self)
    cdef object timeout_error(self, double timeout)


cdef bint rest(Stall stall, double* moved_at, double until) noexcept nogil
cdef bint is_warning_due(StallTimer* timer) except -1
cdef int wait_patiently(Stall stall, double timeout) except -1


cdef inline int wait(Stall stall, double timeout, int spins) except -1:
    """Wait for the stall's `need`. The first microseconds are inline, and keep the GIL."""
    cdef Condition need = stall.need
    while not holds(need):
        if spins == 0:
            return wait_patiently(stall, timeout)
        spins -= 1
        pause_cpu()
    return 0
