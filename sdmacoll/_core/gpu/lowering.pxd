cimport cython
from libcpp.vector cimport vector

from ..._base.native cimport u32, u64, u8
from ..._gpu.native cimport Op
from ..schedule.schedule cimport Move, Schedule
from .channels cimport Sizes


# As much of a message as a slot holds.
cdef struct Piece:
    u32 channel
    u32 step  # its place among the round's pieces in that channel and direction
    u64 address
    u64 nbytes
    u64 landing  # its offset from the receiver's grant, or kNoLanding
    bint is_operand
    bint is_done


cdef struct Tally:  # of a channel
    u32 pieces[2]  # that the round sends, and receives
    u32 held       # incoming pieces that have no credit yet
    bint has_operand  # one of those is to be reduced where it is
    bint has_landings  # one of those goes to our grant, and has not been awaited
    u64 sent, landed   # by SDMA, in this call: pieces, and those known to be delivered


cdef struct Contact:  # with a peer
    bint is_posted, is_taken  # our handshake, and its
    bint has_grant
    u64 grant  # the address here that its landings count from


cdef struct Span:
    u64 address
    u64 nbytes
    u32 channel
    u64 number  # of an SDMA piece; or the held pieces before an operand


@cython.final
cdef class Lowering:
    cdef Schedule schedule
    cdef Sizes sizes
    cdef bint has_sdma
    cdef u64 areas[4]
    cdef bint may_grant, has_heard_machine
    cdef bint has_long  # the call has a message that is not short
    cdef vector[Op] ops
    cdef vector[int] peers
    cdef vector[Contact] contacts
    cdef vector[Tally] tallies
    cdef vector[Piece] sends, receives
    cdef vector[Span] operands, in_flight
    cdef u8 next_flags

    cdef void lower(self) noexcept nogil
    cdef Op* emit(self, u8 kind, u32 channel, u64 source, u64 target, u64 nbytes) noexcept nogil
    cdef void meet(self, int peer) noexcept nogil
    cdef void add_handshake(self, u8 kind, int peer) noexcept nogil
    cdef void take_handshake(self, u32 channel) noexcept nogil
    cdef void hear_machine(self) noexcept nogil
    cdef void lower_round(self) noexcept nogil
    cdef void cut(self, const Move* move) noexcept nogil
    cdef bint is_written_here(self, const Piece* piece) noexcept nogil
    cdef void send(self, size_t first, size_t end, bint is_early) noexcept nogil
    cdef void compute(self) noexcept nogil
    cdef void add_operand(self, const Move* move) noexcept nogil
    cdef void receive(self, size_t first, size_t end) noexcept nogil
    cdef void await_landings(self) noexcept nogil
    cdef void credit(self, u32 channel) noexcept nogil
    cdef void add_copy(self, u8 flags, u32 channel, u64 source, u64 target,
                       u64 nbytes) noexcept nogil
    cdef void await_sources(self, u64 address, u64 nbytes) noexcept nogil
