from libcpp.unordered_map cimport unordered_map

from ..._base.native cimport u64
from ..._gpu.native cimport Status
from ..call.gpu_order cimport Sequence
from ..runtime.team cimport Team
from ..runtime.timer cimport StallTimer
from .mappings cimport Mappings


cdef class Watch:
    cdef Team team
    cdef object context
    cdef readonly object lease
    cdef Sequence sequence
    cdef Status* status
    cdef u64 for_kernels      # the status's address there
    cdef list exposed         # not empty once kernels that we do not launch may use the status
    cdef object error         # the first, until a call has raised it
    cdef int gpu_error        # from a call without the GIL
    cdef unordered_map[u64, StallTimer] stalls
    cdef list last_stalls     # those of the last examination that found any
    cdef dict suspected       # how often each stall has come back since its peer was found gone
    cdef Mappings mappings    # kept up to date, if there are any
    cdef object net_proxy     # to other machines, or None
    cdef list net_proxies     # the same, for the condition that ends the lease
    cdef dict unanswered      # how often in a row each rank that it awaits was found gone
    cdef object __weakref__

    cdef int check(self) except -1
    cdef int examine(self) except -1
    cdef int examine_net_proxy(self) except -1
    cdef list current_stalls(self)
    cdef int examine_stall(self, u64 stall) except -1
    cdef str doing(self, u64 stall)
    cdef dict own_call(self)
    cdef int give_up(self, error) except -1
    cdef object take_error(self)
    cdef object failure(self)
    cdef object fault_error(self, str doing)
    cdef str awaited(self)
    cdef int finish(self) except -1
