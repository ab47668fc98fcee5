cimport cython
from libcpp.vector cimport vector

from ..._base.native cimport Bell, Condition, Cursor, Plan, Step, u64
from ..contract cimport Progress, Transport
from .native cimport Bulk, NetRegion, Peer, Span, Standing
from .networks cimport Network


@cython.final
cdef class NetTransport(Transport):
    cdef readonly Network network
    cdef str reason
    cdef readonly Transport on_node
    cdef vector[Peer*] peers
    cdef vector[char] is_off_node
    cdef object ids
    cdef u64 id
    cdef double longest_silence
    cdef NetRegion* region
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
    cdef Bulk* open_bulk(self, int peer, bint is_send, u64 tag, u64 scratch_bytes) noexcept nogil
    cdef Condition move_slice(self, Bulk* bulk, u64 address, u64 nbytes) noexcept nogil
    cdef void close_bulk(self, Bulk* bulk) noexcept nogil
    cdef void withdraw_bulks(self) noexcept nogil
    cdef Progress run_on_node(self, const Plan* plan, const Step* step) noexcept nogil
    cdef int issue(self, const Plan* plan, const Cursor* cursor) noexcept nogil
    cdef int reap(self) except -1
