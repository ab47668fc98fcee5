cdef class Mapping:
    cdef char* data
    cdef readonly Py_ssize_t nbytes
    cdef Py_ssize_t offset
    cdef object file
    cdef object __weakref__
