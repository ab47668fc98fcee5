cimport cython

from ..._base.native cimport u64
from ..call.buffers cimport Buffer
from ..collective.fifo cimport CollectiveQueue
from ..runtime.progress_queue cimport Task
from .message cimport Message


cdef class Counts:
    cdef u64 by_route[5]
    cdef readonly u64 by_gpu  # which count in their routes too
    cdef public bint is_logged


@cython.final
cdef class MessageTask(Task):
    cdef Message message
    cdef Buffer buffer
    cdef Counts counts
    cdef MessageTask beside  # the receive of a Sendrecv, while its send is awaited
    cdef CollectiveQueue collectives  # if it is a piece of their current call
    cdef bint cancelled
    cdef bint only_asks  # an Iprobe, to which a rank that left in good order is no error
    cdef u64 event   # borrowed for a buffer in GPU memory
    cdef object staging

    cdef int use_gpu(self) except -1
    cdef void let_go(self) noexcept
    cdef void quarantine(self) noexcept
    cdef str doing(self)
    cdef bint is_lost(self, int peer) noexcept
    cdef list lacking(self)
    cdef str near_misses(self)
