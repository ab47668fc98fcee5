from ..planner cimport Call
from .rounds cimport Rounds


cdef bint fills_buffer_by_puts(const Call* call) noexcept
cdef void write_call(Rounds rounds) noexcept
