"""Where each rank posts a header for every collective call, whatever the transport and route.

A header carries the call's fingerprint, and either the rank's block or the places of its buffers.
The latter is its grant: no peer touches a user's buffer before seeing the header for that call.
"""

cimport cython

from ..._base.lines cimport LINE_PAIR
from ..runtime.team cimport Team


cdef inline u64 slot_size(u64 inline_bytes, int size) noexcept:
    return (2 + (size * sizeof(Extents) - 1) // LINE_PAIR) * LINE_PAIR + inline_bytes


cdef u64 control_bytes(u64 inline_bytes, int size) noexcept:
    """The control block takes the start of the team's payload."""
    return HEADER_SLOTS * slot_size(inline_bytes, size)


@cython.final
cdef class ControlBlock(CallLog):
    def __init__(self, Team team, u64 inline_bytes):
        CallLog.__init__(self, team)
        self.rank = team.rank
        self.bell = &team.presences[team.rank].bell
        self.slot_bytes = slot_size(inline_bytes, team.size)
        for rank in range(team.size):
            self.slots.push_back(<char*>team.payload_of(rank))
