cimport cython
from libcpp.vector cimport vector

from ..._base.native cimport u64, u8
from ..._gpu.device cimport Device
from ..._gpu.native cimport Handle, WindowPeer
from ..call.buffers cimport Buffer
from .watch cimport Watch


@cython.final
cdef class GpuWindow:
    cdef readonly object block
    cdef object context, local
    cdef Device device
    cdef Watch watch
    cdef Handle handle
    cdef vector[WindowPeer] peers
    cdef vector[u64] host_inboxes  # each peer's counters here, or 0 if they are in GPU memory
    cdef list pending    # the sources of puts that no quiet has followed
    cdef bint has_puts

    cdef int place_on_gpus(self, boot, list sizes, u64 row) except -1
    cdef int place_on_hosts(self, boot, list sizes, u64 row) except -1
    cdef object adopt(self, local, order)
    cdef int transfer(self, u8 kind, Buffer buffer, int peer, u64 offset, int signal) except -1
    cdef int put(self, Buffer buffer, int peer, u64 offset, int signal) except -1
    cdef int get(self, Buffer buffer, int peer, u64 offset, u64 source) except -1
    cdef int quiet(self, order) except -1
    cdef int wait_signal(self, int peer, u64 count, int signal, double timeout, order) except -1
    cdef object device_handle(self)
    cdef int finish(self, order) except -1
    cdef bint begin(self, order) except -1
    cdef int end(self, order, bint captured, objects) except -1
    cdef int launch(self, order, u64 verb, u64 source, u64 amount, u64 offset, int peer,
                    int signal, double timeout) except -1
