# Runs of pages in the heap, and shelves that find a free one of a size in constant time.

from .._base.native cimport u32, u64
from .arenas cimport GRAIN, leading_zeros, trailing_zeros
from .mapping cimport round_up


cdef enum:
    BINS = 256  # four to each doubling of size
    TRIES = 8   # in a bin whose extents may be too short

cdef enum:
    TAKEN
    WARM  # free, and it has its pages
    COLD  # free, and it reads as zeros


# An arena has an array of these, one for each grain and then a taken one. Only those at which an
# extent starts have a size. They are private memory, so a fork copies them.
cdef struct Extent:
    u64 offset
    u64 size
    u64 used          # at most so many bytes of it are an array; 0 if it has none
    Extent* before    # in the arena, or NULL
    Extent* previous  # in its bin
    Extent* next
    Extent* older     # on its shelf
    Extent* newer
    u32 state
    u32 born          # how many forks came before it was taken


cdef struct Shelf:
    u32 state
    u64 nbytes
    Extent* oldest
    Extent* newest
    u64 filled[4]  # a bit for each bin
    Extent* bins[BINS]


cdef inline Extent* after(Extent* extent) noexcept nogil:
    return extent + extent.size // GRAIN


cdef inline u32 bin_of(u64 size) noexcept nogil:
    cdef u32 power = 63 - leading_zeros(size)
    return 4 * power + (size >> (power - 2) & 3)


cdef inline void shelve(Shelf* shelf, Extent* extent) noexcept nogil:
    cdef u32 index = bin_of(extent.size)
    extent.state = shelf.state
    extent.previous = NULL
    extent.next = shelf.bins[index]
    if extent.next != NULL:
        extent.next.previous = extent
    shelf.bins[index] = extent
    shelf.filled[index // 64] |= <u64>1 << index % 64
    extent.older = shelf.newest
    extent.newer = NULL
    if extent.older != NULL:
        extent.older.newer = extent
    else:
        shelf.oldest = extent
    shelf.newest = extent
    shelf.nbytes += extent.size


cdef inline void unshelve(Shelf* shelf, Extent* extent) noexcept nogil:
    cdef u32 index = bin_of(extent.size)
    extent.state = TAKEN
    if extent.next != NULL:
        extent.next.previous = extent.previous
    if extent.previous != NULL:
        extent.previous.next = extent.next
    else:
        shelf.bins[index] = extent.next
        if extent.next == NULL:
            shelf.filled[index // 64] &= ~(<u64>1 << index % 64)
    if extent.newer != NULL:
        extent.newer.older = extent.older
    else:
        shelf.newest = extent.older
    if extent.older != NULL:
        extent.older.newer = extent.newer
    else:
        shelf.oldest = extent.newer
    shelf.nbytes -= extent.size


cdef inline Extent* split(Extent* extent, u64 size) noexcept nogil:
    """Shortens a taken extent to `size`, and returns the rest, also taken."""
    cdef Extent* rest = extent + size // GRAIN
    rest.offset, rest.size = extent.offset + size, extent.size - size
    rest.before, rest.state = extent, TAKEN
    extent.size = size
    after(rest).before = rest
    return rest


cdef inline void put_back(Shelf* shelf, Extent* extent) noexcept nogil:
    """Shelves a taken extent, merged with its neighbours on that shelf."""
    cdef Extent* neighbour = after(extent)
    if neighbour.state == shelf.state:
        unshelve(shelf, neighbour)
        extent.size, neighbour.size = extent.size + neighbour.size, 0
    neighbour = extent.before
    if neighbour != NULL and neighbour.state == shelf.state:
        unshelve(shelf, neighbour)
        neighbour.size, extent.size = neighbour.size + extent.size, 0
        extent = neighbour
    after(extent).before = extent
    shelve(shelf, extent)


cdef inline bint fits(const Extent* extent, u64 size, u64 alignment) noexcept nogil:
    return round_up(extent.offset, alignment) + size <= extent.offset + extent.size


cdef inline Extent* find(const Shelf* shelf, u64 size, u64 alignment) noexcept nogil:
    """One of the shortest extents that fit, or NULL."""
    cdef u32 index = bin_of(size), _
    cdef u64 filled
    cdef Extent* extent
    while index < BINS:
        filled = shelf.filled[index // 64] >> index % 64
        if filled == 0:
            index = (index | 63) + 1
            continue
        index += trailing_zeros(filled)
        extent = shelf.bins[index]
        for _ in range(TRIES):
            if fits(extent, size, alignment):
                return extent
            extent = extent.next
            if extent == NULL:
                break
        index += 1
    return NULL


cdef inline Extent* carve(Shelf* shelf, Extent* extent, u64 size, u64 alignment) noexcept nogil:
    """Takes the first such part of an extent that fits."""
    cdef u64 gap = round_up(extent.offset, alignment) - extent.offset
    unshelve(shelf, extent)
    if gap:
        extent = split(extent, gap)
        shelve(shelf, extent.before)
    if extent.size > size:
        shelve(shelf, split(extent, size))
    return extent
