cdef void note_callback(bint is_entering) noexcept nogil
cdef bint yield_mpi_lock() noexcept nogil
