from .._base.native cimport u64


cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*before)() noexcept nogil, void (*in_parent)() noexcept nogil,
                       void (*in_child)() noexcept nogil)

cdef extern from "<unistd.h>" nogil:
    int getpagesize()

cdef enum:
    HUGE_PAGE = 2 << 20


cdef inline u64 round_up(u64 value, u64 power_of_two) noexcept nogil:
    return (value + power_of_two - 1) & -power_of_two


cdef class Mapping:
    cdef char* data
    cdef readonly Py_ssize_t nbytes
    cdef object file
    cdef object __weakref__


cdef char* map_file(int descriptor, u64 offset, u64 nbytes, bint user_visible) noexcept nogil
cdef void unmap(char* data, u64 nbytes) noexcept nogil
cdef bint remap(char* data, u64 nbytes, int descriptor, u64 offset, bint shared) noexcept nogil
cdef void detach(char* data, u64 nbytes, int descriptor, u64 offset) noexcept nogil
