"""A call on host memory that compares the counts of one on the GPU, before that runs."""

cimport cython
from libc.string cimport memset

from ..call.operation cimport ALLTOALL, has_own_counts, received_bytes, sent_bytes


@cython.final
cdef class Precheck:
    cdef bint prepare(self, const Call* call) noexcept nogil:
        """Returns False if the call needs none."""
        cdef int peer
        if not has_own_counts(call.operation):
            return False
        self.claims.resize(call.size)
        self.heard.resize(call.size)
        for peer in range(call.size):
            self.claims[peer] = sent_bytes(call, peer)
        memset(&self.call, 0, sizeof(Call))
        self.call.operation, self.call.rank, self.call.size = ALLTOALL, call.rank, call.size
        self.call.largest, self.call.total = sizeof(u64), call.size * sizeof(u64)
        return True

    cdef int dissenter(self, const Call* call) noexcept nogil:
        """Once it has run: a rank that would send what the call does not expect, or -1."""
        cdef int peer
        for peer in range(call.size):
            if peer != call.rank and self.heard[peer] != received_bytes(call, peer):
                return peer
        return -1
