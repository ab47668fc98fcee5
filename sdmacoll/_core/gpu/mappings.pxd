cimport cython
from libcpp.vector cimport vector

from ..._base.native cimport u64
from ..._gpu.device cimport Device
from ..runtime.team cimport Team


@cython.final
cdef class Mappings:
    cdef Device device
    cdef int rank, size
    cdef vector[void*] heaps
    cdef vector[u64*] tables  # each rank's: where it has mapped each arena of each rank
    cdef vector[u64] opened   # how many of each rank's arenas we have mapped

    cdef int refresh(self) except -1
    cdef bint is_mapped_by_all(self, u64 place) noexcept
    cdef u64 address_for(self, int peer, u64 place) noexcept
