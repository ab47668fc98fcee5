"""Where each rank posts a header for every collective call, whatever the transport and route.

A header carries the call's fingerprint, and either the rank's block or the places of its buffers.
The latter is its grant: no peer touches a user's buffer before seeing the header for that call.
"""

cimport cython

from .._base.lines cimport LINE_PAIR
from .team cimport Team


cdef inline u64 slot_size(u64 inline_bytes, int size) noexcept:
    return (2 + (size * sizeof(Terms) - 1) // LINE_PAIR) * LINE_PAIR + inline_bytes


cdef u64 board_bytes(u64 inline_bytes, int size) noexcept:
    """The board takes the start of the team's payload: the slots, then the log."""
    return HEADER_SLOTS * slot_size(inline_bytes, size) + LOG_ENTRIES * sizeof(Fingerprint)


@cython.final
cdef class Board:
    def __init__(self, Team team):
        self.rank = team.rank
        self.bell = &team.presences[team.rank].bell
        self.slot_bytes = slot_size(team.transport.abilities.inline_bytes, team.size)
        for rank in range(team.size):
            self.slots.push_back(<char*>team.payload_of(rank))

    cdef dict fingerprint_of(self, int rank, u64 sequence):
        cdef Fingerprint entry = log_entry(self, rank, sequence)[0]
        return entry if sequence and entry.sequence == sequence else None

    cdef dict last_fingerprint_of(self, int rank):
        cdef u64 slot
        return self.fingerprint_of(
            rank, max([log_entry(self, rank, slot).sequence for slot in range(<u64>LOG_ENTRIES)]))

    cdef tuple first_difference(self, int peer):
        """Our fingerprint and the peer's, for the call at which the digests parted."""
        cdef u64 sequence
        for sequence in range(self.sequence - min(self.sequence, <u64>HEADER_SLOTS), self.sequence):
            ours = self.fingerprint_of(self.rank, sequence + 1)
            theirs = self.fingerprint_of(peer, sequence + 1)
            if {**ours, "own_bytes": 0} != {**theirs, "own_bytes": 0}:
                break
        return ours, theirs
