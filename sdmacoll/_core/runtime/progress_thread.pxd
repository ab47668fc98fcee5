from ..._base.native cimport u64
from .progress_queue cimport Lane, Task


cdef int enrol(Lane lane, u64 nbytes) except -1
cdef void withdraw(Lane lane) noexcept
cdef void rouse(Lane lane) noexcept
cdef void await_errand() noexcept nogil
cdef bint linger(Lane lane) noexcept
cdef bint attend_briefly(Task task, bint patiently) noexcept
cdef int attend(Task task) except -1
