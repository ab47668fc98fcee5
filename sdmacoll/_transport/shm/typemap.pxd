cimport cython
from libcpp.vector cimport vector

from ..._base.native cimport u64


cdef enum:
    MOST_AXES = 12
    OFFSET_BITS = 47


cdef struct Run:
    long long offset
    u64 nbytes
    u64 before  # the bytes of the runs before it


cdef struct Axis:
    u64 count
    long long stride


# Items at every point of some axes, the fastest first. Each item is the same runs of bytes.
cdef struct Block:
    u64 start  # among the map's packed bytes
    u64 nbytes
    char* base
    int axis_count
    Axis axes[MOST_AXES]
    u64 item_bytes
    const Run* runs  # NULL if an item is one run, at its start
    u64 run_count


@cython.final
cdef class TypeMap:
    cdef vector[Block] blocks
    cdef object kept    # what owns its runs
    cdef u64 nbytes
    cdef u64 low, high  # the addresses that it spans
    cdef u64 address    # of its packed bytes, once it is registered

    cdef void add(self, Block* block) noexcept
    cdef bint is_in_runs(self) noexcept
    cdef bint register(self) noexcept
    cdef void move(self, u64 start, u64 nbytes, char* packed, bint unpacks) noexcept nogil


cdef void copy_typed(char* target, const char* source, u64 nbytes) noexcept nogil


cdef inline bint is_typed(u64 address) noexcept nogil:
    return address >> 63
