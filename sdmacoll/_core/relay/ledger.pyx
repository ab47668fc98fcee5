"""Each rank's latest calls. They are its team's notice, which a rank looks at only once it stalls.

Ranks that disagree never take each other's messages, since those are tagged with the digest. So
they stall, and some rank then waits for one whose log differs from its own.
"""

cimport cython

from ..._base.native cimport load_system, store_system
from ..board cimport digest_after, fingerprint_of
from ..fences cimport load_words, store_words


cdef inline Log* log_of(Team team, int rank) noexcept nogil:
    return <Log*>(team.presences[rank] + 1)


cdef inline Entry entry_of(Team team, int rank, u64 sequence) noexcept nogil:
    cdef Entry entry
    load_words(&entry, &log_of(team, rank).entries[sequence % ENTRIES], sizeof(Entry))
    return entry


@cython.final
cdef class Ledger:
    def __init__(self, Team team):
        self.team = team

    cdef void enter(self, const Call* call) noexcept nogil:
        cdef Log* log = log_of(self.team, call.rank)
        self.sequence += 1
        cdef Entry entry
        entry.fingerprint = fingerprint_of(call, self.sequence)
        entry.digest = self.digest = digest_after(self.digest, call, &entry.fingerprint)
        store_words(&log.entries[self.sequence % ENTRIES], &entry, sizeof(Entry))
        store_system(&log.sequence, self.sequence)  # the release publishes the entry

    cdef u64 sequence_of(self, int rank) noexcept:
        return load_system(&log_of(self.team, rank).sequence)

    cdef dict last_fingerprint_of(self, int rank):
        cdef u64 sequence = self.sequence_of(rank)
        if sequence == 0:
            return None
        return entry_of(self.team, rank, sequence).fingerprint

    cdef tuple first_difference(self, int peer):
        """Our fingerprint and the peer's for the call at which the digests parted, or None."""
        cdef u64 our_last = self.sequence_of(self.team.rank), their_last = self.sequence_of(peer)
        cdef u64 newest = max(our_last, their_last), sequence = min(our_last, their_last)
        cdef Entry ours, theirs
        difference = None
        while sequence and newest - sequence < ENTRIES - 2:
            ours = entry_of(self.team, self.team.rank, sequence)
            theirs = entry_of(self.team, peer, sequence)
            if theirs.fingerprint.sequence != sequence or theirs.digest == ours.digest:
                break
            difference = ours.fingerprint, theirs.fingerprint
            sequence -= 1
        return difference
