from .._base.native cimport u32, u64


cdef enum Access:
    READ
    WRITE   # every byte is overwritten
    UPDATE  # some bytes are kept or read


# A layout is 0 for a flat buffer. Otherwise it is a digest of the shape, with one of these bits.
cdef enum:
    C_ORDER = 1
    FORTRAN_ORDER = 2


cdef inline bint layouts_conflict(u32 a, u32 b) noexcept nogil:
    return a ^ b == C_ORDER | FORTRAN_ORDER


cdef class Buffer:
    cdef str role      # its name in messages
    cdef u64 address
    cdef u64 nbytes
    cdef u64 itemsize
    cdef u32 layout
    cdef object owner  # keeps the bytes alive
    cdef list copies   # functions that copy received bytes out to the user's memory, or None

    cdef int take(self, message, Access access, int blocks) except -1
    cdef int take_blocks(self, message, Access access, int blocks, u64* counts,
                         u64* offsets) except -1
    cdef int take_memory(self, memory, Access access) except -1
    cdef int take_packed(self, element, list blocks, bint bounded, Access access) except -1
    cdef u64 entries(self, u64 extent, u64 skipped, int blocks) except? 0
    cdef int point_at(self, array) except -1
    cdef int add_copy(self, copy) except -1
    cdef object as_bytes(self)
    cdef int make_private(self) except -1
    cdef int deliver(self) except -1
    cdef void drop(self) noexcept


cdef inline bint overlap(u64 a, u64 a_bytes, u64 b, u64 b_bytes) noexcept nogil:
    return a < b + b_bytes and b < a + a_bytes and a_bytes != 0 and b_bytes != 0
