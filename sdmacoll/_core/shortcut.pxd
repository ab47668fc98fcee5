from .calls cimport Calls
from .planner cimport Operation


cdef bint take_shortcut(Calls calls, Operation operation, sendbuf, recvbuf, op) noexcept
