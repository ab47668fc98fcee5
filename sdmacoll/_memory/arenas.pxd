from .._base.native cimport u64


cdef extern from * nogil:
    int leading_zeros "__builtin_clzll"(u64 value) noexcept
    int trailing_zeros "__builtin_ctzll"(u64 value) noexcept


cdef enum:
    GRAIN = 4096  # divides every page size


cdef inline int arena_at(u64 offset) noexcept nogil:
    return 63 - leading_zeros(offset)


cdef class Arenas:
    cdef readonly object file
    cdef int descriptor
    cdef bint own
    cdef u64 mapped     # of our own heap, bit k says that arena k is mapped
    cdef u64 bases[64]  # where each arena is mapped, or 0
    cdef u64 frozen[64]  # of each, 0 or the address of a flag for each grain: see snapshots.pxd

    cpdef u64 address_of(self, u64 offset) except 0
    cdef u64 offset_of(self, u64 address, u64 nbytes) noexcept nogil
    cdef bint is_frozen(self, u64 offset) noexcept nogil
    cdef u64 locate(self, u64 address, u64 nbytes) noexcept nogil
    cdef u64 reach(self, u64 offset) noexcept nogil
    cdef bint has_owner(self) noexcept nogil


cdef Arenas own_arenas()
