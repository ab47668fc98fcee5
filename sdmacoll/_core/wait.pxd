from .._base.native cimport Bell, Condition, holds, pause_cpu


cdef class Stall:
    cdef double began  # when the wait stopped spinning; 0 restarts the clock
    cdef bint warned   # since it began

    cdef bint is_over(self) except -1
    cdef int check(self) except -1
    cdef str explain(self)


cdef int wait_patiently(Condition need, Bell* bell, Stall stall, double timeout) except -1


cdef inline int wait(Condition need, Bell* bell, Stall stall, double timeout, int spins) except -1:
    """The wait routine. Its first microseconds are inline, and keep the GIL."""
    while not holds(need):
        if spins == 0:
            return wait_patiently(need, bell, stall, timeout)
        spins -= 1
        pause_cpu()
    return 0
