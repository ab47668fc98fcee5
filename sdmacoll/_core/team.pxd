from libcpp.vector cimport vector

from .._base.native cimport Bell, Link, u64
from .._transport.contract cimport Transport


cdef enum State:
    PRESENT
    LEFT
    FAILED
    MISMATCHED


cdef enum:
    REASON_BYTES = 1024


# The head of a rank's part of the segment. Only that rank writes it, but for the bell.
cdef struct Presence:
    Bell bell
    char bell_line[124]
    u64 state      # stored last, so that whoever sees it change can read the rest
    u64 failed_in  # sequence number of the call that failed
    char reason[REASON_BYTES]


cdef class Team:
    cdef readonly int rank
    cdef readonly int size
    cdef readonly Transport transport
    cdef readonly object segment
    cdef readonly list processes
    cdef str noun
    cdef double timeout
    cdef int spins
    cdef u64 payload_offset
    cdef vector[Presence*] presences
    cdef vector[Link] links
    cdef tuple refusal  # the exception type and message for any further use
    cdef bint closed
    cdef int users      # calls in progress, which need the segment to stay mapped
    cdef object __weakref__

    cdef u64 payload_of(self, int rank) noexcept
    cdef int refuse(self) except -1
    cdef int fail(self, error, u64 sequence) except -1
    cdef void announce(self, State state, str reason) noexcept
    cdef void release(self) noexcept
    cdef object loss_of(self, int peer, str doing, bint is_gone=*)
    cdef str name(self, int peer)


cdef inline int enter(Team team) except -1:
    if team.refusal is not None:
        team.refuse()
    team.users += 1
    return 0


cdef inline void leave(Team team) noexcept:
    team.users -= 1
    if team.closed and team.users == 0:
        team.release()
