"""The address space of a process's heap.

Each process keeps all its peer-mappable arrays in one sparse memory file. Arena k is the part from
offset 2**k up to 2**(k + 1). A process maps an arena, its own or a peer's, when it first meets an
offset there, and keeps it. So an offset is a complete handle: it needs no message to resolve and
never goes stale, however arrays come and go.
"""

import os

from cpython.pylifecycle cimport Py_AtExit
from libc.errno cimport EACCES, EAGAIN, errno
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap
from posix.unistd cimport F_TEST, close, lockf

from .._base.native cimport compare_swap_agent, load_system, store_system
from .mapping cimport Mapping

from .memfile import MemoryFile


cdef extern from * nogil:
    int leading_zeros "__builtin_clzll"(u64 value) noexcept
    int trailing_zeros "__builtin_ctzll"(u64 value) noexcept

cdef extern from "<fcntl.h>" nogil:
    enum: FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE
    int fallocate(int fd, int mode, long long offset, long long length)

FIRST_ARENA = 26  # 64 MiB

cdef Arenas own = None
cdef int held_descriptor = -1


cdef class Arenas:
    def __cinit__(self, file):
        self.file, self.descriptor = file, file.fileno()
        self.mappings = []

    cpdef u64 address_of(self, u64 offset) except 0:
        """The address of an offset in our own heap."""
        cdef int k = 63 - leading_zeros(offset)
        cdef u64 start = <u64>1 << k
        cdef Mapping mapping
        if not self.mapped & start:
            mapping = Mapping(self.file, start, start, user_visible=True)
            self.mappings.append(mapping)
            self.bases[k] = <u64>mapping.data
            store_system(&self.mapped, self.mapped | start)  # after the base, for offset_of
        return self.bases[k] + offset - start

    cdef u64 offset_of(self, u64 address, u64 nbytes) noexcept nogil:
        """The offset of memory that lies inside an arena, or else 0."""
        cdef u64 left = load_system(&self.mapped), inside, start
        while left:
            start = left & -left
            inside = address - self.bases[trailing_zeros(left)]
            if inside < start and nbytes <= start - inside:
                return start + inside
            left -= start
        return 0

    cdef u64 reach(self, u64 offset) noexcept nogil:
        """The address of an offset in a peer's heap, or 0 if it cannot be mapped."""
        cdef int k = 63 - leading_zeros(offset)
        cdef u64 start = <u64>1 << k
        cdef void* data
        if load_system(&self.bases[k]) == 0:
            data = mmap(NULL, start, PROT_READ | PROT_WRITE, MAP_SHARED, self.descriptor, start)
            if data == MAP_FAILED:
                return 0
            if not compare_swap_agent(&self.bases[k], 0, <u64>data):
                munmap(data, start)
        return load_system(&self.bases[k]) + offset - start

    def locate(self, u64 offset):
        """The address of an offset, whoever's heap it is."""
        cdef u64 address = self.address_of(offset) if self.own else self.reach(offset)
        if address == 0:
            raise MemoryError("cannot map a peer's shared memory; raise `ulimit -v` if it is set")
        return address

    cdef bint has_owner(self) noexcept nogil:
        """Whether the heap's process is still running, and so holds its lock."""
        return self.own or (
            lockf(self.descriptor, F_TEST, 0) != 0 and (errno == EACCES or errno == EAGAIN))

    def discard(self, u64 offset, u64 nbytes):
        """Give pages back to the system. They read as zeros afterwards."""
        cdef int failed
        with nogil:
            failed = fallocate(
                self.descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, nbytes)
        return not failed


cdef void depart() noexcept nogil:
    # Drops the lock that tells peers we are alive. Registered after mpi4py's hook, this runs just
    # before its MPI_Finalize, which would otherwise wait for peers that are waiting for us.
    close(held_descriptor)


cdef Arenas own_arenas():
    global own, held_descriptor
    cdef Arenas fresh
    if own is None:
        fresh = Arenas(MemoryFile.create("heap"))
        fresh.own = True
        fresh.file.hold()
        if own is None:  # another thread may have got here first
            if held_descriptor < 0:
                Py_AtExit(depart)
            own, held_descriptor = fresh, fresh.file.fileno()
    return own


def own_heap():
    """This process's arenas."""
    return own_arenas()


def _forget_parent():
    global own
    own = None


os.register_at_fork(after_in_child=_forget_parent)
