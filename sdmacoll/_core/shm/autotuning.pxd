cimport cython
from libcpp.unordered_map cimport unordered_map

from ..._base.native cimport Plan, u32, u64
from ..call.operation cimport Call


cdef enum:
    STAGE_IT = 64  # an offer, by which one rank chooses staging for all
    SHORTEST_STREAMED = 48 << 10  # of a call's output


cpdef enum Question:
    ROUTE           # the second way is staging, or in a reduction the kernel's copies
    DIRECT_STORES   # the second way is streaming stores, into peers' buffers
    STAGING_STORES  # likewise into staging


# For one question, one operation or one peer's puts, and sizes within a factor of two.
cdef struct Record:
    u64 calls
    float cost[2]  # seconds for a byte


@cython.final
cdef class Autotuner:
    cdef unordered_map[u64, Record] records
    cdef Record* route  # these two if the current call is being timed
    cdef Record* stores
    cdef double began

    cdef Record* record_for(self, Question question, u32 kind, u64 nbytes) noexcept nogil
    cdef bint takes_second_route(self, const Call* call) noexcept nogil
    cdef void choose_stores(self, Question question, u32 kind, Plan* plan) noexcept nogil
    cdef void start(self) noexcept nogil
    cdef void stop(self, const Plan* plan, bint took_second_route) noexcept nogil
