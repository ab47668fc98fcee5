# Gives a forked child the heap's arrays as they are at the fork.
#
# The parent freezes them: it maps them privately, so that the file's pages stay as they are and
# either side copies a page when it writes. Peers can then no longer reach them through the file.
# While a call is under way peers may be writing there already, so the child gets copies instead.

from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memset
from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap, munmap
from posix.unistd cimport pwrite

from .._base.native cimport store_system, u64, u8
from .arenas cimport GRAIN, Arenas, arena_at
from .extents cimport Extent, after
from .headroom cimport has_room
from .mapping cimport detach, remap


cdef extern from "<sys/mman.h>" nogil:
    enum: MREMAP_FIXED, MREMAP_MAYMOVE
    void* mremap(void* data, size_t nbytes, size_t new_bytes, int flags, void* place)


# Of arrays that could not be frozen.
cdef struct Copy:
    char* data  # NULL if there was no memory for it. The child then sees later writes.
    u64 offset
    u64 size
    Copy* next


cdef inline char* data_at(Arenas heap, u64 offset) noexcept nogil:
    cdef int k = arena_at(offset)
    return <char*>(heap.bases[k] + offset - (<u64>1 << k))


cdef inline bint set_frozen(Arenas heap, u64 offset, u64 size, bint frozen) noexcept nogil:
    cdef int k = arena_at(offset)
    cdef u64 start = <u64>1 << k
    if heap.frozen[k] == 0:
        store_system(&heap.frozen[k], <u64>calloc(start // GRAIN, 1))
    if heap.frozen[k] == 0 or not remap(
            data_at(heap, offset), size, heap.descriptor, offset, not frozen):
        return False
    memset(<u8*>heap.frozen[k] + (offset - start) // GRAIN, frozen, size // GRAIN)
    return True


cdef inline bint thaw(Arenas heap, const Extent* extent) noexcept nogil:
    """Nobody may write to it meanwhile."""
    cdef u64 done = 0
    cdef Py_ssize_t step
    while done < extent.size:
        step = pwrite(heap.descriptor, data_at(heap, extent.offset + done), extent.size - done,
                      extent.offset + done)
        if step <= 0:
            return False
        done += step
    return set_frozen(heap, extent.offset, extent.size, False)


cdef inline void take_snapshots(Arenas heap, Extent* extent, bint may_freeze,
                                Copy** copies) noexcept nogil:
    """Of the arena that starts with that extent, a run of neighbours at a time."""
    cdef u64 offset, size
    while extent.size:
        offset, size = extent.offset, 0
        while extent.used and not heap.is_frozen(extent.offset):
            size, extent = size + extent.size, after(extent)
        if size == 0:
            extent = after(extent)
        elif not (may_freeze and set_frozen(heap, offset, size, True)):
            add_copy(heap, offset, size, copies)


cdef inline void add_copy(Arenas heap, u64 offset, u64 size, Copy** copies) noexcept nogil:
    cdef Copy* copy = <Copy*>malloc(sizeof(Copy))
    cdef void* data = MAP_FAILED
    if copy == NULL:
        return
    if has_room(size):
        data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    copy[0] = Copy(NULL, offset, size, copies[0])
    if data != MAP_FAILED:
        copy.data = <char*>memcpy(data, data_at(heap, offset), size)
    copies[0] = copy


cdef inline void finish_copies(Arenas heap, Copy** copies, bint in_child) noexcept nogil:
    cdef Copy* copy
    cdef char* place
    while copies[0] != NULL:
        copy, copies[0] = copies[0], copies[0].next
        place = data_at(heap, copy.offset)
        if not in_child:
            if copy.data != NULL:
                munmap(copy.data, copy.size)
        elif copy.data == NULL or mremap(copy.data, copy.size, copy.size,
                                         MREMAP_MAYMOVE | MREMAP_FIXED, place) == MAP_FAILED:
            detach(place, copy.size, heap.descriptor, copy.offset)
        free(copy)
