cimport cython

from ..._base.native cimport u64
from ..._gpu.device cimport Device
from ..call.arguments cimport Arguments
from ..call.gpu_order cimport Order
from .channels cimport Channels
from .lowering cimport Lowering
from .mappings cimport Mappings
from .program cimport Program
from .watch cimport Watch


@cython.final
cdef class GpuCollectives:
    cdef readonly object context
    cdef readonly Watch watch
    cdef Device device
    cdef Mappings mappings
    cdef Channels channels
    cdef Lowering lowering
    cdef Order side  # for nonblocking calls
    cdef u64 kernel

    cdef Program prepare(self, Arguments arguments, u64 call_number)
    cdef Program prepare_for_stream(self, Arguments arguments, u64 call_number)
    cdef int put_on_stream(self, Program program, Order order) except -1
    cdef u64 direct_place(self, Arguments arguments, bint may_wait) except? 0
    cdef Program write(self, Arguments arguments, u64 call_number, bint may_wait)
