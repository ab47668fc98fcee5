"""Allocates pages of this process's heap, and keeps the most recently freed ones warm.

Free neighbours merge, so arrays of varied sizes reuse the same pages, and so the same cache lines.
NumPy's allocator calls in here, with or without the GIL, so taking and giving back run no Python.
"""

cimport cython
from cpython.ref cimport Py_INCREF
from libc.errno cimport EINTR, ENOMEM, errno
from libc.stdlib cimport calloc, free
from libc.string cimport memset
from posix.mman cimport MADV_REMOVE, madvise
from posix.unistd cimport close

from .._base.native cimport Lock, load_system, lock_briefly, u32, unlock
from .arenas cimport GRAIN, Arenas, arena_at, own_arenas
from .children cimport Child, add_child, forget_ended, hold
from .extents cimport (
    COLD, TAKEN, WARM, Extent, Shelf, carve, find, fits, put_back, shelve, split, unshelve)
from .headroom cimport has_room
from .mapping cimport HUGE_PAGE, getpagesize, pthread_atfork, round_up
from .snapshots cimport Copy, data_at, finish_copies, set_frozen, take_snapshots, thaw

from .._base import settings
from .mapping import unmappable
from .memfile import refusal, require_memory


cdef extern from "<fcntl.h>" nogil:
    enum: FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE
    int fallocate(int descriptor, int mode, long long offset, long long nbytes)
    int posix_fallocate(int descriptor, long long offset, long long nbytes)

cdef enum:
    FIRST_ARENA = 26  # 64 MiB
    RESERVE_STEP = 16 * HUGE_PAGE  # a signal undoes a whole call, so calls are short
    COLLAPSE = 25  # MADV_COLLAPSE, of Linux 6.1, which older headers lack
    FREES_PER_LOOK = 1024  # at whether children have ended

cdef u64 TOO_MUCH = <u64>1 << 56
cdef Arenas heap = None
cdef u64 page = getpagesize()
cdef u64 limit
cdef bint wants_huge_pages
cdef bint inherited = False  # this is a forked child, and the pages are the parent's

cdef Lock lock  # for what follows. It is held across a fork, and never while pages come or go
cdef Extent* extents[64]  # of each arena
cdef Shelf warm, cold
cdef Child* children = NULL
cdef u32 forks = 0, frees = 0
cdef int childs_end = -1
cdef Copy* copies = NULL


cdef int start() except -1:
    global heap, limit, wants_huge_pages
    if heap is None:
        chosen = min(settings.POOL.get(), TOO_MUCH), settings.HUGE_PAGES.get(), own_arenas()
        if heap is None:  # another thread may have got here first
            limit, wants_huge_pages, heap = chosen
            warm.state, cold.state = WARM, COLD
            pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child)
    return 0


cdef Grant take(u64 nbytes, u64 spare) noexcept nogil:
    """Fresh pages are refused unless they leave `spare` bytes of memory free."""
    if inherited or nbytes >= TOO_MUCH:
        return Grant(NULL, False, ENOMEM)
    cdef u64 size = round_up(max(nbytes, 1), page)
    cdef Extent* extent = take_warm(size, max(nbytes, 1))
    if extent == NULL and children != NULL:
        release_held()
        extent = take_warm(size, max(nbytes, 1))
    if extent != NULL:
        return Grant(data_of(extent), False, 0)
    cdef Grant grant = take_cold(size, max(nbytes, 1), spare)
    if grant.data == NULL and grant.code == ENOMEM:
        lock_briefly(&lock)
        trim_and_unlock(0)
        grant = take_cold(size, max(nbytes, 1), spare)
    return grant


cdef u64 size_at(void* data) noexcept nogil:
    """How much was taken there, or 0 if the memory is not the pool's."""
    cdef Extent* extent = extent_at(data)
    return 0 if extent == NULL else extent.size


cdef bint give_back(void* data) noexcept nogil:
    """False if the memory is not the pool's."""
    global frees
    cdef Extent* extent = extent_at(data)
    cdef bint looks = False, is_held = False
    if extent == NULL or inherited:
        return extent != NULL
    lock_briefly(&lock)
    extent.used = 0
    if heap.is_frozen(extent.offset) and not set_frozen(heap, extent.offset, extent.size, False):
        unlock(&lock)  # and it is never used again
        return True
    if children != NULL:
        frees += 1
        is_held = hold(children, extent)
        looks = is_held or frees % FREES_PER_LOOK == 0
    if is_held:
        unlock(&lock)
    else:
        release_and_unlock(extent)
    if looks:
        release_held()
    return True


cdef u64 take_sparse(u64 nbytes, bint reserves) except 0:
    """The offset of zeros that hold no array. Unless it `reserves`, use gives them pages."""
    start()
    cdef u64 size = round_up(nbytes, page), backed = size if reserves else page
    cdef int code = 0
    require_memory(backed)
    lock_briefly(&lock)
    cdef Extent* extent = find(&cold, size, page)
    if extent == NULL:
        extent = open_arena(size)
    if extent == NULL:
        code = errno
    else:
        extent = carve(&cold, extent, size, page)
        extent.used = 0
    unlock(&lock)
    if code:
        raise unmappable(nbytes, code)
    # Its last page gives the file its length.
    code = EINTR
    while code == EINTR:
        code = posix_fallocate(heap.descriptor, extent.offset + size - backed, backed)
    if code:
        cool(extent)
        raise refusal(backed, code)
    return extent.offset


cdef void give_back_sparse(u64 offset) noexcept:
    cool(extent_at(data_at(heap, offset)))


cdef void note_use(void* data, u64 nbytes) noexcept nogil:
    """An array has been resized where it is."""
    extent_at(data).used = nbytes


cdef void share_again(u64 address, u64 nbytes) noexcept nogil:
    """Thaw an array that no child has any longer, if this is all of it. The caller is about to
    send or receive those bytes, and so no other thread may write to them."""
    cdef Extent* extent = <Extent*>NULL if forks == 0 else extent_at(<void*>address)
    if extent == NULL or not 0 < extent.used <= nbytes or not heap.is_frozen(extent.offset):
        return
    release_held()
    lock_briefly(&lock)
    if heap.is_frozen(extent.offset) and (children == NULL or extent.born >= children.number):
        thaw(heap, extent)
    unlock(&lock)


cdef inline char* data_of(const Extent* extent) noexcept nogil:
    return data_at(heap, extent.offset)


cdef inline Extent* extent_at(void* data) noexcept nogil:
    cdef u64 offset = 0 if <u64>data % GRAIN else heap.locate(<u64>data, 1)
    if offset == 0:
        return NULL
    cdef int k = arena_at(offset)
    return extents[k] + (offset - (<u64>1 << k)) // GRAIN


cdef inline Extent* take_warm(u64 size, u64 used) noexcept nogil:
    cdef bint aligns
    lock_briefly(&lock)
    cdef Extent* extent = find(&warm, size, GRAIN)
    if extent != NULL:
        aligns = size >= HUGE_PAGE and fits(extent, size, HUGE_PAGE)
        extent = carve(&warm, extent, size, HUGE_PAGE if aligns else GRAIN)
        extent.born, extent.used = forks, used
    unlock(&lock)
    return extent


cdef Grant take_cold(u64 size, u64 used, u64 spare) noexcept nogil:
    cdef u64 alignment = HUGE_PAGE if size >= HUGE_PAGE else GRAIN
    # The rest of its last huge page goes to the warm shelf, if that can keep it.
    cdef u64 whole = round_up(size, alignment) if limit >= HUGE_PAGE else size
    cdef int code
    if not has_room(whole + spare):
        return Grant(NULL, False, ENOMEM)
    lock_briefly(&lock)
    cdef Extent* extent = find(&cold, whole, alignment)
    if extent == NULL:
        extent = open_arena(whole)
    if extent == NULL:
        code = errno
        unlock(&lock)
        return Grant(NULL, False, -code)
    extent = carve(&cold, extent, whole, alignment)
    unlock(&lock)
    code = reserve(extent)
    if code:
        cool(extent)
        return Grant(NULL, False, code)
    if whole > size:
        lock_briefly(&lock)
        release_and_unlock(split(extent, size))
    lock_briefly(&lock)
    extent.born, extent.used = forks, used
    unlock(&lock)
    return Grant(data_of(extent), True, 0)


cdef Extent* open_arena(u64 size) noexcept nogil:
    """Shelves the first unused arena that has `size` bytes. NULL, with errno set, if it cannot."""
    cdef int k = FIRST_ARENA
    while extents[k] != NULL or <u64>1 << k < size:
        k += 1
    cdef u64 nbytes = <u64>1 << k
    if heap.reach(nbytes) == 0:
        return NULL
    extents[k] = <Extent*>calloc(nbytes // GRAIN + 1, sizeof(Extent))
    if extents[k] != NULL:
        extents[k].offset = extents[k].size = nbytes
        shelve(&cold, extents[k])
    return extents[k]


cdef int reserve(const Extent* extent) noexcept nogil:
    """Backs it with pages now, so that touching it cannot end in SIGBUS. Returns an errno."""
    cdef u64 done = 0, step
    cdef int code
    while done < extent.size:
        step = min(extent.size - done, <u64>RESERVE_STEP)
        if wants_huge_pages and step >= HUGE_PAGE:
            make_huge(extent.offset + done, data_of(extent) + done, step // HUGE_PAGE)
        code = posix_fallocate(heap.descriptor, extent.offset + done, step)
        if code == 0:
            done += step
        elif code != EINTR:
            return code
    return 0


cdef void make_huge(u64 offset, char* data, u64 count) noexcept nogil:
    # Collapsing works even where shmem_enabled is `never`, the usual setting. It refuses a range
    # with no page, and copies those that it finds, so each huge page starts as a single small one.
    cdef u64 index
    for index in range(count):
        posix_fallocate(heap.descriptor, offset + (index + 1) * HUGE_PAGE - page, page)
    madvise(data, count * HUGE_PAGE, COLLAPSE)


cdef inline void release_and_unlock(Extent* extent) noexcept nogil:
    if extent.size > limit:
        unlock(&lock)
        cool(extent)
    else:
        put_back(&warm, extent)
        trim_and_unlock(limit)


cdef inline void trim_and_unlock(u64 most) noexcept nogil:
    """Cools the oldest warm pages beyond `most` bytes. Each cut is between two huge pages."""
    cdef Extent* extent
    cdef u64 excess, cut
    while warm.nbytes > most:
        extent = warm.oldest
        excess = min(warm.nbytes - most, extent.size)
        cut = (extent.offset + extent.size - excess) // HUGE_PAGE * HUGE_PAGE
        unshelve(&warm, extent)
        if cut > extent.offset:
            extent = split(extent, cut - extent.offset)
            shelve(&warm, extent.before)
        unlock(&lock)
        cool(extent)
        lock_briefly(&lock)
    unlock(&lock)


cdef void cool(Extent* extent) noexcept nogil:
    """Gives a taken extent's pages to the system. If that fails, it is never used again."""
    cdef int punch = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
    # UCX and the MPIs see madvise, and drop their cached registrations. It fails after mlock.
    if (madvise(data_of(extent), extent.size, MADV_REMOVE) == 0
            or fallocate(heap.descriptor, punch, extent.offset, extent.size) == 0):
        lock_briefly(&lock)
        put_back(&cold, extent)
        unlock(&lock)


cdef void release_held() noexcept nogil:
    cdef Extent* extent
    lock_briefly(&lock)
    cdef Extent* released = forget_ended(&children)
    unlock(&lock)
    while released != NULL:
        extent, released = released, released.next
        lock_briefly(&lock)
        release_and_unlock(extent)


cdef void before_fork() noexcept nogil:
    global forks, childs_end
    cdef int k
    if not inherited:
        release_held()
        lock_briefly(&lock)
        forks += 1
        childs_end = add_child(&children, forks)
        for k in range(FIRST_ARENA, 64):
            if extents[k] != NULL:
                take_snapshots(heap, extents[k], load_system(&calls_under_way) == 0, &copies)


cdef void after_fork_in_parent() noexcept nogil:
    if not inherited:
        close(childs_end)
        finish_copies(heap, &copies, False)
        unlock(&lock)


cdef void after_fork_in_child() noexcept nogil:
    global inherited
    finish_copies(heap, &copies, True)
    inherited = True  # so nothing here takes the lock again


@cython.final
cdef class Block:
    """Owns memory for the NumPy arrays that are based on it."""

    cdef readonly u64 address, size
    cdef readonly u64 offset  # in the heap. In a forked child, new blocks are ordinary and have 0

    def __dealloc__(self):
        if not give_back(<void*>self.address):
            free(<void*>self.address)

    @property
    def __array_interface__(self):
        data = self.address, False
        return {"version": 3, "data": data, "shape": (self.size,), "typestr": "|u1"}


def allocate_for_ever(u64 nbytes):
    """Unlike an array's, its pages stay shared across a fork, as those that a GPU maps must."""
    cdef u64 offset = take_sparse(nbytes, True)
    cdef Block block = Block()
    Py_INCREF(block)
    block.offset, block.size = offset, round_up(nbytes, page)
    block.address = heap.address_of(offset)
    return block


def allocate(nbytes, bint zeroed=False):
    start()
    cdef u64 wanted = min(nbytes, TOO_MUCH)
    cdef Block block = Block()
    cdef Grant grant
    block.size = round_up(max(wanted, 1), page)
    with nogil:
        grant = Grant(<char*>calloc(block.size, 1), True, ENOMEM) if inherited else take(wanted, 0)
        if zeroed and grant.data != NULL and not grant.is_zero:
            memset(grant.data, 0, wanted)
    if grant.data == NULL:
        require_memory(nbytes)
        raise unmappable(nbytes, -grant.code) if grant.code < 0 else refusal(nbytes, grant.code)
    block.address = <u64>grant.data
    block.offset = heap.locate(block.address, 1)
    return block


def warm_bytes():
    return warm.nbytes


def owns(u64 address):
    """Whether an allocation that has not been freed starts there."""
    cdef Extent* extent = <Extent*>NULL if heap is None else extent_at(<void*>address)
    return extent != NULL and extent.size != 0 and extent.state == TAKEN
