"""The address space of a process's heap.

Each process keeps all its peer-mappable arrays in one sparse memory file. Arena k is the part from
offset 2**k up to 2**(k + 1). A process maps an arena, its own or a peer's, when it first meets an
offset there, and keeps it. So an offset is a complete handle: it needs no message to resolve and
never goes stale, however arrays come and go.
"""

from cpython.pylifecycle cimport Py_AtExit
from libc.errno cimport EACCES, EAGAIN, errno
from posix.unistd cimport F_TEST, close, getpid, lockf

from .._base.native cimport compare_swap_agent, load_system
from .mapping cimport map_file, unmap

from .mapping import unmappable
from .memfile import MemoryFile


cdef Arenas own = None
cdef int own_pid = 0  # a forked child makes a heap of its own
cdef int held_descriptor = -1


cdef class Arenas:
    def __cinit__(self, file):
        self.file, self.descriptor = file, file.fileno()

    cpdef u64 address_of(self, u64 offset) except 0:
        """Like `reach`, but it raises."""
        cdef u64 address = self.reach(offset)
        if address == 0:
            raise unmappable(<u64>1 << arena_at(offset), errno)
        return address

    cdef u64 offset_of(self, u64 address, u64 nbytes) noexcept nogil:
        """The offset at which peers can reach a part of one array, or else 0."""
        cdef u64 offset = self.locate(address, nbytes)
        return 0 if offset == 0 or self.is_frozen(offset) else offset

    cdef bint is_frozen(self, u64 offset) noexcept nogil:
        cdef int k = arena_at(offset)
        cdef const char* flags = <char*>load_system(&self.frozen[k])
        return flags != NULL and flags[(offset - (<u64>1 << k)) // GRAIN]

    cdef u64 locate(self, u64 address, u64 nbytes) noexcept nogil:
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
        """The address of an offset, or 0 if it cannot be mapped."""
        cdef int k = arena_at(offset)
        cdef u64 start = <u64>1 << k, mapped = 0
        cdef char* data
        if load_system(&self.bases[k]) == 0:
            data = map_file(self.descriptor, start, start, False)
            if data == NULL:
                return 0
            if not compare_swap_agent(&self.bases[k], 0, <u64>data):
                unmap(data, start)
            # After the base, for `locate`.
            while self.own and not compare_swap_agent(&self.mapped, mapped, mapped | start):
                mapped = load_system(&self.mapped)
        return load_system(&self.bases[k]) + offset - start

    cdef bint has_owner(self) noexcept nogil:
        """Whether the heap's process is still running, and so holds its lock."""
        return self.own or (
            lockf(self.descriptor, F_TEST, 0) != 0 and (errno == EACCES or errno == EAGAIN))


cdef void depart() noexcept nogil:
    # Drops the lock that tells peers we are alive. Registered after mpi4py's hook, this runs just
    # before its MPI_Finalize, which would otherwise wait for peers that are waiting for us.
    close(held_descriptor)


cdef Arenas own_arenas():
    global own, own_pid, held_descriptor
    cdef Arenas fresh
    if own_pid != getpid():
        fresh = Arenas(MemoryFile.create("heap"))
        fresh.own = True
        fresh.file.hold()
        if own_pid != getpid():  # another thread may have got here first
            if held_descriptor < 0:
                Py_AtExit(depart)
            own, own_pid, held_descriptor = fresh, getpid(), fresh.file.fileno()
    return own


def own_heap():
    """This process's arenas."""
    return own_arenas()
