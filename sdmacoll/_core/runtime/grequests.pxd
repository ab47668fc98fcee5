cdef bint is_null(request) noexcept
cdef void make_null(request) noexcept
