from libc.string cimport memcpy


cdef enum:
    SHORT_COPY = 2 << 10  # up to here the C library's copy is the fastest on any CPU


cdef void fan_out(
    char** targets, int count, int streamed, const char* source, size_t nbytes) noexcept nogil


cdef inline void copy_bytes(char* target, const char* source, size_t nbytes) noexcept nogil:
    if nbytes <= SHORT_COPY:
        memcpy(target, source, nbytes)
    else:
        fan_out(&target, 1, 0, source, nbytes)
