"""The address space of a process's heap.

Each process keeps all its peer-mappable arrays in one sparse memory file. Arena k is the part from
offset 2**k up to 2**(k + 1). A process maps an arena, its own or a peer's, when it first meets an
offset there, and keeps it. So an offset is a complete handle: it needs no message to resolve and
never goes stale, however arrays come and go.
"""

import os

from cpython.pylifecycle cimport Py_AtExit
from posix.unistd cimport close

from .mapping cimport Mapping

from .memfile import MemoryFile


cdef extern from *:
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
        self.file = file
        self.mappings = []

    cpdef u64 address_of(self, u64 offset) except 0:
        cdef int k = 63 - leading_zeros(offset)
        cdef u64 start = <u64>1 << k
        cdef Mapping mapping
        if not self.mapped & start:
            mapping = Mapping(self.file, start, start, self.own)
            self.mappings.append(mapping)
            self.bases[k] = <u64>mapping.data
            self.mapped |= start
        return self.bases[k] + offset - start

    cdef u64 offset_of(self, u64 address, u64 nbytes) noexcept:
        """The offset of memory that lies inside an arena, or else 0."""
        cdef u64 left = self.mapped, inside, start
        while left:
            start = left & -left
            inside = address - self.bases[trailing_zeros(left)]
            if inside < start and nbytes <= start - inside:
                return start + inside
            left -= start
        return 0

    def discard(self, u64 offset, u64 nbytes):
        """Give pages back to the system. They read as zeros afterwards."""
        cdef int fd = self.file.fileno(), failed
        with nogil:
            failed = fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, nbytes)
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
