cimport cython
from libcpp.map cimport map
from libcpp.pair cimport pair

from .._base.native cimport Lock, u64
from .runtime cimport IpcHandle, Runtime


cdef enum:
    MOST_ARENAS = 128
    OFFSET_BITS = 48


# A place names GPU memory in any process: 1 + the arena's index, above the offset in it.
cdef inline u64 arena_of(u64 place) noexcept nogil:
    return (place >> OFFSET_BITS) - 1


cdef inline u64 offset_of(u64 place) noexcept nogil:
    return place & ((<u64>1 << OFFSET_BITS) - 1)


# In the process's host heap, where peers can read it without asking.
cdef struct Directory:
    u64 count  # stored last
    IpcHandle handles[MOST_ARENAS]


# What a thread had set before it came to work on our device.
cdef struct Visit:
    int device
    int capture_mode


@cython.final
cdef class Device:
    cdef readonly Runtime runtime
    cdef readonly int ordinal
    cdef readonly u64 stream  # for short work that waits for nothing
    cdef Directory* directory
    cdef u64 bases[MOST_ARENAS]
    cdef u64 sizes[MOST_ARENAS]
    cdef map[pair[u64, u64], u64] opened  # by a peer's heap and the arena's index
    cdef Lock opening

    cdef int publish(self, u64 base, u64 nbytes) noexcept nogil
    cdef object error(self, int code, str doing)
    cdef Visit arrive(self) noexcept nogil
    cdef void depart(self, Visit visit) noexcept nogil
    cdef int copy_now(self, u64 target, u64 source, u64 nbytes) noexcept nogil
    cdef int query(self, u64 event) noexcept nogil
    cdef u64 place_of(self, u64 address, u64 nbytes) noexcept nogil
    cdef u64 count_arenas(self, void* heap) noexcept nogil
    cdef int reach(self, void* heap, u64 place, u64* address) noexcept nogil
    cdef int open(self, void* heap, u64 index, const IpcHandle* handle, u64* base) noexcept nogil
