cimport cython

from ..._base.native cimport u64
from ..._gpu.native cimport Channel, GridState
from ..schedule.schedule cimport Limits
from ..schedule.topology cimport Topology


cdef struct Sizes:
    u64 longest_short  # a longer message goes by SDMA if it can, and may land in a grant
    u64 long_slot
    u64 off_node_slot
    Limits limits


@cython.final
cdef class Channels:
    cdef Sizes sizes
    cdef bint has_sdma
    cdef Channel* table  # in GPU memory, as are these two
    cdef GridState* grid
    cdef u64 work

    cdef int connect_on_node(self, boot, context, lease, Channel* table) except -1
    cdef int connect_off_node(self, boot, context, watch, Channel* table) except -1


cdef Sizes sizes_for(u64 staging_bytes, const Topology* topology) noexcept
