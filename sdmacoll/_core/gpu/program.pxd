cimport cython
from libcpp.vector cimport vector

from ..._base.native cimport Cursor, u64
from ..._gpu.copies cimport Copy
from ..._gpu.device cimport Device
from ..._gpu.native cimport Exchange
from ..._gpu.proxy_thread cimport NativeProxy
from ..._transport.contract cimport Progress
from ..planner cimport Route
from .watch cimport Watch


cdef enum Kind:
    COPY
    EXCHANGE
    RECORD  # the event
    AWAIT   # the event


cdef struct Instruction:
    Kind kind
    size_t index  # in `copies` or `exchanges`


@cython.final
cdef class Program:
    cdef Device device
    cdef Watch watch
    cdef NativeProxy* proxy  # to be woken, or NULL
    cdef u64 stream
    cdef u64 event
    cdef u64 kernel          # for exchanges, or 0 if the host runs them
    cdef Route route
    cdef object owners
    cdef vector[Instruction] instructions
    cdef vector[Copy] copies
    cdef vector[Exchange] exchanges
    cdef size_t next
    cdef Cursor cursor
    cdef u64 moves

    cdef void add(self, Kind kind) noexcept
    cdef void add_copy(self, Copy copy) noexcept
    cdef void add_fence(self) noexcept
    cdef Exchange* add_exchange(self, const Exchange* model) noexcept
    cdef Progress advance(self) noexcept nogil
    cdef Progress run(self, Instruction instruction) noexcept nogil
    cdef void find_lacking(self, vector[int]& ranks) noexcept nogil
