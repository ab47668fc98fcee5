"""Allocates uncached GPU memory that peers can map, from arenas that only grow.

Taking and releasing need no GIL, since torch's allocator calls them under a lock of its own.
"""

cimport cython
from cython.operator cimport dereference, predecrement
from libcpp.map cimport map
from libcpp.set cimport set as ordered_set

from .._base.native cimport Lock, lock_briefly, u64, unlock
from .device cimport Device, Visit
from .runtime cimport kOutOfMemory

from collections import deque

from .errors import GpuError


cdef extern from *:
    """
    static void* (*take_for_torch)(size_t);
    static void (*release_for_torch)(void*, size_t);
    extern "C" __attribute__((visibility("default"))) void* sdmacoll_heap_allocate(
        size_t bytes, int, void*) {
      return take_for_torch(bytes);
    }
    extern "C" __attribute__((visibility("default"))) void sdmacoll_heap_free(
        void* address, size_t bytes, int, void*) {
      release_for_torch(address, bytes);
    }
    """
    void* (*take_for_torch)(size_t) noexcept nogil
    void (*release_for_torch)(void*, size_t) noexcept nogil

cdef enum:
    ALIGNMENT = 512
    PAGE = 2 << 20
    SMALLEST_ARENA = 32 << 20
    # Arenas double up to here, and later add a sixteenth each, so their number never limits a GPU.
    LARGE_ARENA = 1 << 30

cdef void* only_heap = NULL


cdef inline u64 round_up(u64 nbytes, u64 step) noexcept nogil:
    return (nbytes + step - 1) // step * step


cpdef u64 next_arena_bytes(u64 total) noexcept nogil:
    return max(<u64>SMALLEST_ARENA, min(total, <u64>LARGE_ARENA), round_up(total // 16, PAGE))


@cython.final
@cython.no_gc_clear
cdef class Block:
    """Nothing on the GPU uses it once it is dropped, except work on `stream`, if it has one."""

    cdef readonly u64 address, nbytes
    cdef public object stream
    cdef object freed
    cdef object __weakref__

    def __init__(self, Heap heap, u64 address, u64 nbytes, stream):
        self.freed, self.address, self.nbytes, self.stream = heap.freed, address, nbytes, stream

    def __dealloc__(self):
        self.freed.append((self.address, self.nbytes, self.stream))


@cython.final
cdef class Heap:
    """Use it with its device current. `after(stream, block)` holds a block until the work that is
    now on a stream has ended, and `reclaim()` drops those whose time has come."""

    cdef Device device
    cdef object after, reclaim
    cdef object freed  # the collector may add at any time
    cdef Lock lock     # guards the rest
    cdef map[u64, u64] gaps         # start and end
    cdef ordered_set[u64] starts    # of arenas, across which gaps must not merge
    cdef readonly u64 total, taken
    cdef readonly int export_code   # why an arena serves only for private copies

    def __init__(self, Device device, after, reclaim):
        global only_heap, release_for_torch, take_for_torch
        self.device, self.after, self.reclaim, self.freed = device, after, reclaim, deque()
        only_heap, take_for_torch, release_for_torch = <void*>self, take_segment, release_segment

    def allocate(self, nbytes, stream=None):
        """`stream` is the CuPy stream that will use the block first. As in CuPy's own pool, a block
        that was freed on it can be used again at once."""
        cdef u64 size = round_up(min(max(nbytes, 1), 1 << 62), ALIGNMENT), address
        cdef int code = 0
        self.reclaim()
        if not (address := self.sort_freed(size, stream)):
            with nogil:
                code = self.take(size, &address)
        self.device.runtime.check(code, f"allocating {nbytes} bytes of GPU memory")
        return Block(self, address, size, stream)

    cdef u64 sort_freed(self, u64 wanted, user) except? 0:
        cdef u64 found = 0, address, size
        later = []
        while self.freed:
            address, size, stream = self.freed.pop()
            if stream is None:
                with nogil:
                    self.release(address, address + size)
            elif not found and size == wanted and user is not None and stream.ptr == user.ptr:
                found = address
            elif self.is_tied_to_a_capture(stream.ptr):
                later.append((address, size, stream))
            else:
                self.after(stream.ptr, Block(self, address, size, None))
        self.freed.extend(later)
        return found

    cdef bint is_tied_to_a_capture(self, u64 stream) except -1:
        try:
            return self.device.runtime.stream_is_capturing(stream)
        except GpuError:  # the null stream, while a blocking one is being captured
            return True

    cdef int take(self, u64 size, u64* address) noexcept nogil:
        cdef int code = 0
        cdef u64 end = 0
        lock_briefly(&self.lock)
        for gap in self.gaps:
            if gap.second - gap.first >= size:
                address[0], end = gap.first, gap.second
                break
        if end:
            self.gaps.erase(address[0])
        else:
            code = self.grow(size, address, &end)
        self.taken += 0 if code else size
        if not code and address[0] + size < end:
            self.gaps[address[0] + size] = end
        unlock(&self.lock)
        return code

    cdef void release(self, u64 start, u64 end) noexcept nogil:
        lock_briefly(&self.lock)
        self.taken -= end - start
        if self.gaps.count(end) and not self.starts.count(end):
            following = self.gaps[end]
            self.gaps.erase(end)
            end = following
        before = self.gaps.lower_bound(start)
        if before != self.gaps.begin() and not self.starts.count(start):
            if dereference(predecrement(before)).second == start:
                start = dereference(before).first
        self.gaps[start] = end
        unlock(&self.lock)

    cdef int grow(self, u64 size, u64* base, u64* end) noexcept nogil:
        cdef u64 needed = round_up(size, PAGE)
        cdef u64 nbytes = max(needed, next_arena_bytes(self.total))
        cdef int code = self.device.runtime.native.allocate_uncached(base, nbytes)
        if code == kOutOfMemory:
            nbytes, code = needed, self.device.runtime.native.allocate_uncached(base, needed)
        if code == 0:
            self.export_code = self.device.publish(base[0], nbytes) or self.export_code
            self.total += nbytes
            self.starts.insert(base[0])
            end[0] = base[0] + nbytes
        return code


cdef void* take_segment(size_t nbytes) noexcept nogil:
    cdef u64 address = 0
    cdef Visit visit = (<Heap>only_heap).device.arrive()
    cdef int code = (<Heap>only_heap).take(round_up(nbytes, ALIGNMENT), &address)
    (<Heap>only_heap).device.depart(visit)
    return NULL if code else <void*>address


cdef void release_segment(void* address, size_t nbytes) noexcept nogil:
    """torch counts on this to wait for the GPU, as the runtime's own free does."""
    cdef Visit visit = (<Heap>only_heap).device.arrive()
    (<Heap>only_heap).device.runtime.native.synchronize()
    (<Heap>only_heap).device.depart(visit)
    (<Heap>only_heap).release(<u64>address, <u64>address + round_up(nbytes, ALIGNMENT))
