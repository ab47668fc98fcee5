from ..._base.native cimport u64


cdef bint is_in_place(message) except -1
cdef tuple split(message, str role, bint per_rank)
cdef tuple split_typed(message, str role, int blocks)
cdef object datatype_in(message, str role)
cdef Py_ssize_t natural(value, str role, str what) except -1
cdef int read_numbers(values, u64* numbers, int blocks, str role, str what) except -1
cdef bint is_number(value) except -1
cdef int refuse_overlaps(const u64* counts, const u64* offsets, int blocks, str role) except -1
