cimport cython

from ..._base.native cimport u64
from ..buffers cimport Buffer
from ..lane cimport Task
from .message cimport Message


cdef class Counts:
    cdef u64 by_route[5]
    cdef readonly u64 by_mpi


@cython.final
cdef class MessageTask(Task):
    cdef Message message
    cdef Buffer buffer
    cdef Counts counts
    cdef bint cancelled

    cdef str doing(self)
    cdef list lacking(self)
    cdef str near_misses(self)
