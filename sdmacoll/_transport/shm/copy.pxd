cdef void fan_out(
    char** targets, int count, int streamed, const char* source, size_t nbytes) noexcept nogil
