from .calls cimport Calls
from .operation cimport Operation


cdef bint take_shortcut(Calls calls, Operation operation, sendbuf, recvbuf, op) noexcept
