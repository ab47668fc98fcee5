from ..._base.native cimport u64
from .progress_queue cimport ProgressQueue, Task


cdef int enrol(ProgressQueue queue, u64 nbytes) except -1
cdef void withdraw(ProgressQueue queue) noexcept
cdef void wake(ProgressQueue queue) noexcept
cdef void await_event() noexcept nogil
cdef bint busy_poll(ProgressQueue queue) noexcept
cdef bint progress_briefly(Task task, bint patiently) noexcept
cdef int progress_inline(Task task) except -1
