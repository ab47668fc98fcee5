cimport cython
from libcpp.vector cimport vector

from ..._base.native cimport Bell, Condition, Cursor, Plan, Step, u64
from ..contract cimport Progress, Transport
from .native cimport Loan, Peer, Zone, Span, Standing, Wire


@cython.final
cdef class Network:
    cdef Wire* wire
    cdef readonly u64 name
    cdef readonly object context
    cdef readonly tuple addresses
    cdef object workers


@cython.final
cdef class UcxTransport(Transport):
    cdef Network network
    cdef readonly Transport near
    cdef vector[Peer*] peers
    cdef vector[char] is_far
    cdef object ids
    cdef u64 id
    cdef double longest_silence
    cdef Zone* zone
    cdef Span mailboxes, window
    cdef object registration
    cdef readonly list kept  # whatever UCX may touch until all ranks have left

    cdef u64 open(self, u64 box_bytes, u64 mirror_offset, Span status, Span window,
                  Bell* bell) except 0
    cdef Standing inquire(self, int peer) noexcept nogil
    cdef bint has_answered(self, int peer) noexcept
    cdef str loss(self, int peer, Standing standing)
    cdef Condition quiet(self, int peer) noexcept nogil
    cdef Condition atomic(self, int peer, int operation, u64 offset, u64 width, u64 operand,
                          u64 reply) noexcept nogil
    cdef u64 atomic_reply(self, int peer) noexcept nogil
    cdef bint lend(self, u64 address, u64 nbytes, Loan* loan) noexcept nogil
    cdef void take_back(self, Loan* loan) noexcept nogil
    cdef Condition push(self, int peer, u64 source, u64 address, u64 nbytes,
                        const void* key) noexcept nogil
    cdef Progress run_near(self, const Plan* plan, const Step* step) noexcept nogil
    cdef int issue(self, const Plan* plan, const Cursor* cursor) noexcept nogil
    cdef bint reap(self) except -1
