from .abi cimport Calls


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
