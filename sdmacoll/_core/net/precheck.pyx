"""A call on host memory that compares the counts and dtypes of one on the GPU, before that runs."""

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
            self.claims[peer] = Claim(sent_bytes(call, peer), call.signature)
        memset(&self.call, 0, sizeof(Call))
        self.call.operation, self.call.rank, self.call.size = ALLTOALL, call.rank, call.size
        self.call.largest, self.call.total = sizeof(Claim), call.size * sizeof(Claim)
        return True

    cdef int dissenter(self, Arguments arguments) noexcept nogil:
        """Once it has run: a rank that would send what the call does not expect, or -1."""
        cdef const Call* call = &arguments.call
        cdef int peer
        for peer in range(call.size):
            if peer != call.rank and not (self.heard[peer].nbytes == received_bytes(call, peer)
                                          and arguments.accepts(peer, self.heard[peer].signature)):
                return peer
        return -1
