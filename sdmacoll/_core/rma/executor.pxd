from ..._base.native cimport u64, u8
from ..runtime.executor cimport Executor
from ..shm.autotuning cimport Autotuner


cdef class WindowExecutor(Executor):
    cdef set unquiet  # the off-node ranks that it has issued steps to
    cdef readonly Autotuner autotuner

    cdef int copy(self, u8 kind, u64 address, u64 nbytes, int peer, u64 offset,
                  int signal) except -1
    cdef u64 atomic(self, int peer, u64 offset, int op, int width, u64 operand, u64 compare,
                    bint fetch) except? 0xfeed
    cdef int quiet(self) except -1
    cdef int quiet_off_node(self) except -1
    cdef int wait_signal(self, int peer, u64 count, int signal, double timeout) except -1
