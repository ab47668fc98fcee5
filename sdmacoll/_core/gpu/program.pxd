cimport cython
from libcpp.vector cimport vector

from ..._base.native cimport u64
from ..._gpu.copies cimport Copy
from ..._gpu.device cimport Device
from ..._gpu.native cimport LaunchHeader, Op
from ..._transport.contract cimport Progress
from ..call.operation cimport Route
from .watch cimport Watch


cdef enum Stage:
    UNSTARTED
    COMMUNICATING
    UNPACKING


@cython.final
cdef class Program:
    cdef Device device
    cdef Watch watch
    cdef u64 kernel
    cdef u64 stream
    cdef u64 event   # follows the work that has been launched
    cdef bint follows_event  # which at first follows the work before the call
    cdef LaunchHeader header
    cdef vector[Op] ops
    cdef vector[Copy] copies  # that unpack the result
    cdef Route route
    cdef object owners
    cdef Stage stage

    cdef int launch_from(self, size_t first) noexcept nogil
    cdef int unpack(self) noexcept nogil
    cdef Progress advance(self) noexcept nogil
    cdef int go_on(self) noexcept nogil
