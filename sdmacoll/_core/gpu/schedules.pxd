from ..call.operation cimport Call
from ..schedule.topology cimport Topology
from .rounds cimport Rounds


cdef bint fills_buffer_by_puts(const Call* call, const Topology* topology) noexcept
cdef void write_call(Rounds rounds) noexcept
