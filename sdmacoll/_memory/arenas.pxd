from .._base.native cimport u64


cdef class Arenas:
    cdef readonly object file
    cdef int descriptor
    cdef bint own
    cdef list mappings
    cdef u64 mapped     # of our own heap, bit k says that arena k is mapped
    cdef u64 bases[64]  # where each arena is mapped, or 0

    cpdef u64 address_of(self, u64 offset) except 0
    cdef u64 offset_of(self, u64 address, u64 nbytes) noexcept nogil
    cdef u64 reach(self, u64 offset) noexcept nogil
    cdef bint has_owner(self) noexcept nogil


cdef Arenas own_arenas()
