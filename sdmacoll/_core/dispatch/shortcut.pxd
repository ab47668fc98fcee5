from ..call.operation cimport Operation
from .calls cimport Calls


cdef bint take_shortcut(Calls calls, Operation operation, sendbuf, recvbuf, op) noexcept
