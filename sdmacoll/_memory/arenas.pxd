from .._base.native cimport u64


cdef class Arenas:
    cdef readonly object file
    cdef bint own
    cdef list mappings
    cdef u64 mapped  # bit k: arena k is mapped at bases[k]
    cdef u64 bases[64]

    cpdef u64 address_of(self, u64 offset) except 0
    cdef u64 offset_of(self, u64 address, u64 nbytes) noexcept


cdef Arenas own_arenas()
