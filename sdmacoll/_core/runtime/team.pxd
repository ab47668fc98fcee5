from libcpp.vector cimport vector

from ..._base.native cimport Bell, Link, u64
from ..._memory cimport pool
from ..._transport.contract cimport Part, Transport
from ..._transport.net.transport cimport NetTransport


cdef enum State:
    PRESENT
    LEFT
    FAILED
    MISMATCHED


cdef enum:
    REASON_BYTES = 1024


# The head of a rank's part of the segment. Only that rank writes it, but for the bell. A notice of
# the team's user may follow. Of an off-node rank we have a mirror of both, from `state` on.
cdef struct Presence:
    Bell bell
    char padding[108]  # so that `state` starts a pair of lines
    # While these differ it may be in a signal handler, and nobody starts to write to its buffers.
    u64 handlers_begun
    u64 handlers_ended
    u64 state      # stored last, so that whoever sees it change can read the rest
    u64 finished   # sequence number of the last call that it had finished by then
    u64 has_sent_all  # it stays only for requests, and has no message left to announce
    u64 orderly    # it went, or is going, for no error
    char reason[REASON_BYTES]


cdef class Team:
    cdef readonly int rank
    cdef readonly int size
    cdef readonly Transport transport
    cdef NetTransport network  # the same, if it can reach other machines, or None
    cdef readonly object segment
    cdef readonly list processes
    cdef public object connection  # a weak reference to its communicator's, for errors
    cdef str noun
    cdef double timeout
    cdef int spins
    cdef int seated         # ranks on this machine
    cdef vector[int] local_ranks  # each rank's place among those, or -1
    cdef u64 payload_offset
    cdef u64 box_bytes, box_payload_offset
    cdef vector[Presence*] presences
    cdef vector[Link] links
    cdef vector[Part] parts
    cdef vector[void*] heaps  # the Arenas of each of the processes, or NULL for an off-node one
    cdef tuple refusal  # the exception type and message for any further use
    cdef u64 stopped    # there is a refusal, for code without the GIL
    cdef u64* abort     # a word that ends the team's kernels, or NULL
    cdef u64 finished   # its last finished call, where calls are numbered
    cdef bint closed
    cdef int users      # calls in progress, which need the segment to stay mapped
    cdef object __weakref__

    cdef u64 payload_of(self, int rank) noexcept nogil
    cdef u64 place_with(self, int peer) noexcept nogil
    cdef Bell* bell_of(self, int peer) noexcept nogil
    cdef bint help_out(self, bint stays_awake) noexcept nogil
    cdef u64 reach(self, int peer, u64 offset) noexcept nogil
    cdef object departures(self)
    cdef bint is_running(self, int peer) noexcept nogil
    cdef bint has_answered(self, int peer) noexcept
    cdef bint is_gone(self, int peer) noexcept nogil
    cdef bint is_anyone_gone(self) noexcept nogil
    cdef void stop(self, kind, str message) noexcept
    cdef int refuse(self) except -1
    cdef int fail(self, error) except -1
    cdef void announce(self, State state, str reason, bint orderly) noexcept
    cdef void release(self) noexcept
    cdef object loss_of(self, int peer, str doing, bint is_gone=*)
    cdef object mapping_error(self, int peer, str doing)
    cdef str name(self, int peer)


cpdef u64 part_bytes(int size, int signals, u64 payload_bytes, u64 notice_bytes=*) noexcept


cdef inline bint is_off_node(Team team, int peer) noexcept nogil:
    return team.local_ranks[peer] < 0


cdef inline void add_user(Team team) noexcept:
    team.users += 1
    pool.calls_under_way += 1


cdef inline int enter(Team team) except -1:
    if team.refusal is not None:
        team.refuse()
    add_user(team)
    return 0


cdef inline void leave(Team team) noexcept:
    team.users -= 1
    pool.calls_under_way -= 1
    if team.closed and team.users == 0:
        team.release()
