"""Each rank's latest collective calls. They are its team's notice, which peers read only to explain
a stall or a disagreement."""

from ..._base.native cimport load_system


cdef class CallLog:
    def __init__(self, Team team):
        self.team, self.own = team, log_of(team, team.rank)

    cdef u64 sequence_of(self, int rank) noexcept:
        return load_system(&log_of(self.team, rank).sequence)

    cdef dict last_fingerprint_of(self, int rank):
        cdef u64 sequence = self.sequence_of(rank)
        if sequence == 0:
            return None
        return entry_of(self, rank, sequence).fingerprint

    cdef tuple first_difference(self, int peer):
        """Our fingerprint and the peer's for the call at which the digests parted, or None."""
        cdef u64 our_last = self.sequence_of(self.team.rank), their_last = self.sequence_of(peer)
        cdef u64 newest = max(our_last, their_last), sequence = min(our_last, their_last)
        cdef LogEntry ours, theirs
        difference = None
        while sequence and newest - sequence < LOG_ENTRIES - 2:
            ours, theirs = entry_of(self, self.team.rank, sequence), entry_of(self, peer, sequence)
            if theirs.fingerprint.sequence != sequence or theirs.digest == ours.digest:
                break
            difference = ours.fingerprint, theirs.fingerprint
            sequence -= 1
        return difference
