cimport cython
from libcpp.vector cimport vector

from ..._base.native cimport Step, u64
from ..._gpu.copies cimport Copy
from ..._gpu.native cimport Exchange, GpuReduce
from ..call.operation cimport Call
from ..schedule.topology cimport Topology
from .mappings cimport Mappings
from .program cimport Program


cdef enum:
    PIECE_ALIGNMENT = 256


# What passes between this rank and one other in a round.
cdef struct Traffic:
    u64 source
    u64 sent
    u64 place     # where the peer is to write
    u64 received
    u64 target    # where those bytes belong, if that is elsewhere; or else 0


@cython.final
cdef class Rounds:
    cdef Program program
    cdef Mappings mappings
    cdef const Call* call
    cdef const Topology* topology
    cdef const Exchange* model
    cdef u64 send, recv     # the call's buffers
    cdef u64 recv_place     # or 0 if peers cannot write there
    cdef u64 staging, staging_place, staging_bytes
    cdef vector[Traffic] traffic
    cdef u64 filled         # bytes of staging that this round has given out
    cdef u64 call_number
    cdef u64 index          # of this round
    cdef bint has_work_behind

    cdef void put(self, int peer, u64 source, u64 nbytes) noexcept
    cdef void receive(self, int peer, u64 offset, u64 nbytes) noexcept
    cdef void stage(self, int peer, u64 spot, u64 nbytes) noexcept
    cdef void exchange(self) noexcept
    cdef void copy(self, Copy copy) noexcept
    cdef void local_reduce(self, GpuReduce local_reduce) noexcept
    cdef bint is_off_node(self, int peer) noexcept
    cdef void add_steps(self, vector[Step]& steps) noexcept
    cdef void copy_out(self) noexcept
