from ...._base.native cimport u32, u64, u8


cdef enum SlotKind:
    NOTHING
    BOOLEAN
    INTEGER
    REAL
    SCALAR  # one of NumPy's
    ARRAY   # its shape follows the head, and then its elements unless it is long
    MARSHAL
    PICKLE
    FAILED  # the words of an error, in place of the object


# The start of a slot. What does not fit the rest of it travels in pieces of its own.
cdef struct Head:
    u8 kind
    u8 is_long
    u8 type_number
    u8 axes
    u32 buffers  # that a long pickle has out of band. Their lengths end its first piece.
    u64 word     # the number itself, or the bytes of the elements or the pickle


cdef class Failure:
    cdef readonly str text
    cdef readonly object error  # on the rank that had it


cdef Failure failure_of(error, int rank, str doing)
cdef list pack(obj, Head* head, u64 room)
cdef list receive_pieces(const Head* head, fill)
cdef object unpack(const Head* head, list pieces, bint copies)
cdef u64 bytes_used(const Head* head) noexcept
