from ..._base.native cimport u64
from .schedule cimport Schedule


cdef void combine(Schedule schedule, u64 wave, int stage) noexcept nogil
cdef void return_kept(Schedule schedule) noexcept nogil
