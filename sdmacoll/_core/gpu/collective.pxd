cimport cython

from ..._base.native cimport u64
from ..._gpu.device cimport Device
from ..call.arguments cimport Arguments
from ..call.operation cimport Route
from ..schedule.schedule cimport Schedule
from .mappings cimport Mappings
from .program cimport Program
from .rounds cimport Rounds
from .watch cimport Watch
from .wiring cimport Wiring


@cython.final
cdef class GpuCollectives:
    cdef readonly object context
    cdef readonly Watch watch
    cdef readonly bint uses_kernels
    cdef readonly str why
    cdef Device device
    cdef Mappings mappings
    cdef Schedule placement  # for its topology
    cdef Wiring for_kernels, for_host
    cdef u64 staging, staging_bytes
    cdef u64 call_number     # of the call that is being written

    cdef Program prepare(self, Arguments arguments, u64 call_number)
    cdef Route put_on_stream(self, Arguments arguments, u64 call_number) except *
    cdef u64 direct_place(self, Arguments arguments, bint may_wait) except? 0
    cdef Program write(self, Arguments arguments, bint by_host, u64 place)
    cdef Rounds rounds_for(self, Program program, Arguments arguments, u64 place)
