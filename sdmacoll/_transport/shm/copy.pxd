cdef void fan_out(
    char** targets, int count, const char* source, size_t nbytes, bint streaming) noexcept nogil
