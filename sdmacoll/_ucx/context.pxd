from libc.stdio cimport FILE

from .abi cimport Calls


cdef class Printout:
    cdef FILE* file
    cdef char* start
    cdef size_t length

    cdef str finish(self)


cdef class Context:
    cdef Calls* ucp
    cdef void* handle
    cdef readonly dict config
    cdef set dependants  # workers and memory, which close before it

    cdef void* opened(self) except NULL


cdef class Memory:
    cdef Context context
    cdef void* handle
    cdef readonly size_t address, nbytes
