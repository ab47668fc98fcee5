cimport cython

from ..._base.native cimport u64
from ..board cimport Fingerprint
from ..planner cimport Call
from ..team cimport Team


cdef enum:
    ENTRIES = 128
    MOST_UNCHECKED = ENTRIES // 2 - 2  # so that the logs of any two ranks overlap


cdef struct Entry:
    Fingerprint fingerprint
    u64 digest


cdef struct Log:
    u64 sequence  # of the last entry, and stored after it
    Entry entries[128]


@cython.final
cdef class Ledger:
    cdef Team team
    cdef u64 sequence
    cdef u64 digest

    cdef void enter(self, const Call* call) noexcept nogil
    cdef u64 sequence_of(self, int rank) noexcept
    cdef dict last_fingerprint_of(self, int rank)
    cdef tuple first_difference(self, int peer)
