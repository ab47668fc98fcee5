from ..._base.native cimport store_system, u64
from ..call.fingerprint cimport Fingerprint, digest_after, fingerprint_of
from ..call.operation cimport Call
from ..runtime.fences cimport load_words, store_words
from ..runtime.team cimport Team


cdef enum:
    LOG_ENTRIES = 128
    MOST_UNCHECKED = LOG_ENTRIES // 2 - 2  # calls in a row, so that any two ranks' logs overlap


cdef struct LogEntry:
    Fingerprint fingerprint
    u64 digest


cdef struct SharedLog:
    u64 sequence  # of the last entry, and stored after it
    LogEntry entries[128]


cdef class CallLog:
    cdef Team team
    cdef SharedLog* own
    cdef u64 sequence  # of the current call; the first is 1
    cdef u64 digest    # of the fingerprints of that call and all before it

    cdef u64 sequence_of(self, int rank) noexcept
    cdef dict last_fingerprint_of(self, int rank)
    cdef tuple first_difference(self, int peer)


cdef inline SharedLog* log_of(Team team, int rank) noexcept nogil:
    return <SharedLog*>(team.presences[rank] + 1)


cdef inline void record(CallLog log, const Call* call) noexcept nogil:
    cdef LogEntry entry
    cdef u64 sequence = log.sequence + 1
    entry.fingerprint = fingerprint_of(call, sequence)
    entry.digest = digest_after(log.digest, call, &entry.fingerprint)
    log.sequence, log.digest = sequence, entry.digest
    store_words(&log.own.entries[sequence % LOG_ENTRIES], &entry, sizeof(LogEntry))
    store_system(&log.own.sequence, sequence)  # the release publishes the entry


cdef inline LogEntry entry_of(CallLog log, int rank, u64 sequence) noexcept nogil:
    cdef LogEntry entry
    load_words(&entry, &log_of(log.team, rank).entries[sequence % LOG_ENTRIES], sizeof(LogEntry))
    return entry
