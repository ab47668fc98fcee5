from .schedule cimport Schedule


cdef void bundle(Schedule schedule, int stage) noexcept nogil
