from ..._base.native cimport u64
from .schedule cimport Schedule


cdef void spread(Schedule schedule, u64 wave, int stage) noexcept nogil
cdef void place_own_block(Schedule schedule, u64 wave) noexcept nogil
cdef void exchange_pairwise(Schedule schedule) noexcept nogil
