cimport cython
from libcpp.vector cimport vector

from ..._base.native cimport Link, Plan, Step, u64
from ..._gpu.device cimport Device
from ..._gpu.native cimport Exchange, Neighbour
from ..arguments cimport Arguments
from ..planner cimport Call, Route
from .mappings cimport Mappings
from .program cimport Program
from .watch cimport Watch


# The state of exchanges: one for kernels, in GPU memory, and one for the host.
@cython.final
cdef class Wiring:
    cdef vector[Link] links
    cdef vector[Neighbour] neighbours
    cdef Exchange model


@cython.final
cdef class GpuCollectives:
    cdef readonly object crew
    cdef readonly Watch watch
    cdef readonly bint uses_kernels
    cdef readonly str why
    cdef Device device
    cdef Mappings mappings
    cdef Wiring for_kernels, for_host
    cdef u64 staging, staging_bytes
    cdef Plan plan
    cdef vector[Step] steps

    cdef Program prepare(self, Arguments arguments)
    cdef Route put_on_stream(self, Arguments arguments) except *
    cdef u64 direct_place(self, Arguments arguments, bint may_wait) except? 0
    cdef Program write(self, Arguments arguments, bint by_host, u64 place)
    cdef void write_round(self, Program program, Arguments arguments, u64 place, u64 done,
                          u64 piece) noexcept
    cdef void write_steps(self, Program program, Exchange* model, vector[Step]& steps) noexcept
