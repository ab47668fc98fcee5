cimport cython
from libcpp.vector cimport vector

from ..._base.native cimport Bell, u64


cdef enum:
    MOST_PACKED = 32  # bytes of an operand


cdef struct Node:
    u64* word  # the arrivals so far, under the sum of their tokens
    u64 arrivals


cdef struct Release:
    u64 number  # of the last barrier that all have come to; stored last
    u64 total   # of their tokens


@cython.final
cdef class CombiningTree:
    cdef vector[Node] path
    cdef vector[u64*] numbers  # of the last barrier in which each rank has done its part
    cdef vector[int] positions
    cdef char* operands  # of a short reduction, by position
    cdef Release* release
    cdef Bell* bell
    cdef int rank
    cdef u64 number  # of the current barrier
    cdef u64 total

    cdef bint arrive(self, u64 token) noexcept nogil
    cdef void let_go(self) noexcept nogil
    cdef bint is_unanimous(self, u64 token, u64 total) noexcept nogil
    cdef void find_lacking(self, vector[int]& ranks) noexcept nogil


cdef u64 tree_bytes(int size) noexcept


cdef inline char* packed_operand(CombiningTree tree, int rank, u64 nbytes) noexcept nogil:
    """A rank writes its own before it arrives, and the last reads all before it lets them go."""
    return tree.operands + tree.positions[rank] * nbytes
