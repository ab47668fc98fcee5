cimport cython
from libcpp.vector cimport vector

from ..._base.native cimport Cursor, u32, u64
from ..._gpu.copies cimport Copy
from ..._gpu.device cimport Device
from ..._gpu.native cimport Exchange, GpuReduce
from ..._gpu.proxy_thread cimport NativeProxy
from ..._transport.contract cimport Progress
from ..call.operation cimport Route
from .watch cimport Watch


cdef enum ActionKind:
    COPY
    LOCAL_REDUCE
    EXCHANGE
    RECORD  # the event
    AWAIT   # the event
    FOLLOW  # record the event on the call's stream


# What the header of a call on the GPU offers. The bits are clear of the planner's.
cdef enum:
    BY_KERNEL = 8
    BY_HOST = 16


cdef struct Instruction:
    ActionKind kind
    size_t index  # in `copies`, `reductions` or `exchanges`


@cython.final
cdef class Program:
    cdef Device device
    cdef Watch watch
    cdef NativeProxy* proxy  # to be woken, or NULL
    cdef u64 stream
    cdef u64 call_stream     # has the work that comes before the call
    cdef u64 event
    cdef u64 kernel          # for exchanges, or 0 if the host runs them
    cdef u64 reduce_kernel
    cdef Program stand_in    # the same call by the host, for a blocking one with a kernel
    cdef bint may_spin       # it is the process's one blocking call that may use its kernel
    cdef Route route
    cdef object owners
    cdef vector[Instruction] instructions
    cdef vector[Copy] copies
    cdef vector[GpuReduce] reductions
    cdef vector[Exchange] exchanges
    cdef size_t next
    cdef Cursor cursor
    cdef u64 moves

    cdef void claim_spin(self) noexcept
    cdef void add(self, ActionKind kind, size_t index=*) noexcept
    cdef void add_copy(self, Copy copy) noexcept
    cdef void add_reduce(self, GpuReduce local_reduce) noexcept
    cdef void add_fence(self) noexcept
    cdef Exchange* add_exchange(self, const Exchange* model) noexcept
    cdef Progress advance(self) noexcept nogil
    cdef Progress run(self, Instruction instruction) noexcept nogil
    cdef void find_lacking(self, vector[int]& ranks) noexcept nogil


cdef u32 offer_of(void* program) noexcept nogil
cdef void* agreed_program(void* program, u32 common) noexcept nogil
