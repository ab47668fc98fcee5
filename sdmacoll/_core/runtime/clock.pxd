from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from ..._base.native cimport u64


cdef extern from * nogil:
    """
    static inline unsigned long long read_ticks() {
    #if defined(__x86_64__)
        return __builtin_ia32_rdtsc();
    #else
        timespec time;
        clock_gettime(CLOCK_MONOTONIC, &time);
        return time.tv_sec * 1000000000ull + time.tv_nsec;
    #endif
    }
    """
    # In any unit. A short call would feel `now`, which waits for the instructions before it.
    u64 ticks "read_ticks"() noexcept


cdef inline double now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + time.tv_nsec * 1e-9
