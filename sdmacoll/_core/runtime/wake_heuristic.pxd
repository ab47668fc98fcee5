from ..._base.native cimport u64


cdef enum:
    WORTH_A_THREAD = 2 << 20  # bytes; shorter copies end about as soon as a thread has woken


cdef void note_start() noexcept
cdef void note_return() noexcept
cdef void note_retirement(bint by_mpi) noexcept
cdef void note_busy_poll(bint succeeded) noexcept
cdef bint mpi_retires() noexcept nogil
cdef bint is_worth_waking(u64 nbytes) noexcept
cdef bint should_busy_poll() noexcept
