"""Where each rank posts a header for every collective call, whatever the transport and route.

A header carries the call's fingerprint, and either the rank's block or the places of its buffers.
The latter is its grant: no peer touches a user's buffer before seeing the header for that call.
"""

cimport cython
from libc.string cimport memcpy

from .._base.native cimport ring_bell, store_system
from .planner cimport ALLGATHERV, INLINE, block_bytes


cdef enum:
    LINE_PAIR = 128


cdef inline u64 slot_size(u64 inline_bytes) noexcept:
    return LINE_PAIR + inline_bytes


cdef u64 board_bytes(u64 inline_bytes) noexcept:
    """The board takes the start of the team's payload: the slots, then the log."""
    return HEADER_SLOTS * slot_size(inline_bytes) + LOG_ENTRIES * sizeof(Fingerprint)


@cython.final
cdef class Board:
    def __init__(self, Team team):
        self.team = team
        self.slot_bytes = slot_size(team.transport.abilities.inline_bytes)

    cdef Header* header_of(self, int rank) noexcept:
        """Where a rank's header for the current call is, or will be."""
        return <Header*>(
            self.team.payload_of(rank) + self.sequence % HEADER_SLOTS * self.slot_bytes)

    cdef void post(self, const Call* call, u32 offer, u32 layout, Places places,
                   const char* block, u64 nbytes) noexcept:
        """Begin a call."""
        cdef u64 counts_digest = 0
        cdef int rank
        if call.operation == ALLGATHERV:
            for rank in range(call.size):
                counts_digest = mix(counts_digest, call.counts[rank])
        self.sequence += 1
        self.digest = mix(mix(self.digest, call.total ^ counts_digest),
                          <u64>call.operation << 32 | <u32>call.root)
        log_entry(self, call.rank, self.sequence)[0] = Fingerprint(
            sequence=self.sequence, operation=call.operation, root=call.root, total=call.total,
            counts_digest=counts_digest, own_bytes=block_bytes(call, call.rank))

        # Peers may be polling the header's line, so it is written last and all at once.
        cdef Header* header = self.header_of(call.rank)
        if not offer & INLINE:
            header.attachment.places = places
        elif nbytes:
            memcpy(inline_block(header, nbytes), block, nbytes)
        header.digest = self.digest
        header.offer = offer
        header.layout = layout
        store_system(&header.sequence, self.sequence)  # the release publishes all of the above
        ring_bell(&self.team.presences[call.rank].bell)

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
            ours = self.fingerprint_of(self.team.rank, sequence + 1)
            theirs = self.fingerprint_of(peer, sequence + 1)
            if {**ours, "own_bytes": 0} != {**theirs, "own_bytes": 0}:
                break
        return ours, theirs


cdef inline Fingerprint* log_entry(Board board, int rank, u64 sequence) noexcept:
    cdef u64 log = board.team.payload_of(rank) + HEADER_SLOTS * board.slot_bytes
    return <Fingerprint*>log + sequence % LOG_ENTRIES
