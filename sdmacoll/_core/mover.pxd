from .lane cimport Lane, Task


cdef int enrol(Lane lane) except -1
cdef void withdraw(Lane lane) noexcept
cdef void rouse(Lane lane) noexcept
cdef void note_retirement(bint by_mpi) noexcept
cdef bint mpi_retires() noexcept nogil
cdef void await_errand() noexcept nogil
cdef int attend(Task task) except -1
