"""Each rank's latest calls. They are its team's notice, which a rank looks at only once it stalls.

Ranks that disagree never take each other's messages, since those are tagged with the digest. So
they stall, and some rank then waits for one whose log differs from its own.
"""

cimport cython

from ..._base.native cimport load_system, store_system
from ..board cimport digest_after, fingerprint_of


cdef inline Log* log_of(Team team, int rank) noexcept nogil:
    return <Log*>(team.presences[rank] + 1)


@cython.final
cdef class Ledger:
    def __init__(self, Team team):
        self.team = team

    cdef void enter(self, const Call* call) noexcept nogil:
        cdef Log* log = log_of(self.team, call.rank)
        self.sequence += 1
        cdef Entry* entry = &log.entries[self.sequence % ENTRIES]
        entry.fingerprint = fingerprint_of(call, self.sequence)
        entry.digest = self.digest = digest_after(self.digest, call, &entry.fingerprint)
        store_system(&log.sequence, self.sequence)

    cdef u64 sequence_of(self, int rank) noexcept:
        return load_system(&log_of(self.team, rank).sequence)

    cdef dict last_fingerprint_of(self, int rank):
        cdef u64 sequence = self.sequence_of(rank)
        if sequence == 0:
            return None
        return log_of(self.team, rank).entries[sequence % ENTRIES].fingerprint

    cdef tuple first_difference(self, int peer):
        """Our fingerprint and the peer's for the call at which the digests parted, or None."""
        cdef const Entry* ours = log_of(self.team, self.team.rank).entries
        cdef const Entry* theirs = log_of(self.team, peer).entries
        cdef u64 newest = max(self.sequence, self.sequence_of(peer))
        cdef u64 sequence = min(self.sequence, self.sequence_of(peer))
        difference = None
        while (sequence and newest - sequence < ENTRIES - 2
               and theirs[sequence % ENTRIES].fingerprint.sequence == sequence
               and theirs[sequence % ENTRIES].digest != ours[sequence % ENTRIES].digest):
            difference = (ours[sequence % ENTRIES].fingerprint,
                          theirs[sequence % ENTRIES].fingerprint)
            sequence -= 1
        return difference
