"""The shared memory of a derived communicator, cut from its ranks' heaps.

Peers have those mapped already, so it takes no file, socket or mapping, and has pages only
where it is used. A part starts with a word for each rank of the machine, which that rank sets once
it has let go. When all have, the part is cleared for the next communicator.
"""

from collections import deque

cimport cython
from libc.string cimport memset
from libcpp.vector cimport vector
from posix.unistd cimport getpid, lseek

from .._base.lines cimport LINE_PAIR
from .._base.native cimport load_system, store_system, u64
from .arenas cimport Arenas, own_arenas
from .mapping cimport round_up
from .pool cimport give_back_sparse, take_sparse

from . import segment


cdef extern from "<unistd.h>":
    enum: SEEK_DATA, SEEK_HOLE

cdef enum:
    MOST_SPARE = 4
    MOST_CLEARED = 128 << 10  # a part with more bytes in use gives its pages back instead
    LOOKS = 4                 # at parts that peers may still be using, each time

cdef list spare = []          # of (bytes, offset)
cdef object retired = deque()  # of (bytes, offset, ranks)


@cython.final
cdef class Part:
    """This rank's, with `nbytes` of zeros for the use of so many ranks."""

    cdef readonly u64 offset
    cdef u64 nbytes, start, whole
    cdef int ranks, pid
    cdef vector[u64*] marks  # ours, in each part

    def __init__(self, u64 nbytes, int ranks):
        self.nbytes, self.ranks, self.pid = nbytes, ranks, getpid()
        self.start = round_up(ranks * sizeof(u64), LINE_PAIR)
        self.whole = self.start + nbytes
        reclaim()
        for entry in spare:
            if entry[0] == self.whole:
                spare.remove(entry)
                self.offset = entry[1]
                return
        self.offset = take_sparse(self.whole, segment.may_refuse_pages())

    def __dealloc__(self):
        cdef u64* mark
        if self.offset and self.pid == getpid():
            for mark in self.marks:
                store_system(mark, True)  # the release follows our last use of that part
            retired.appendleft((self.whole, self.offset, self.ranks))
            reclaim()


cpdef int reclaim() except -1:
    """Returns how many parts are left that some rank has not let go of."""
    cdef Arenas heap = own_arenas()
    cdef u64* words
    cdef int rank
    for _ in range(min(len(retired), LOOKS)):
        whole, offset, ranks = entry = retired.popleft()
        words = <u64*>heap.reach(offset)
        if not all([load_system(words + rank) for rank in range(ranks)]):
            retired.append(entry)
        elif len(spare) < MOST_SPARE and clear(heap, offset, whole):
            spare.append((whole, offset))
        else:
            give_back_sparse(offset)
    return len(retired)


cdef bint clear(Arenas heap, u64 offset, u64 nbytes) noexcept:
    """Zero the pages that it has, unless they are many."""
    cdef long long at = offset, end = offset + nbytes, hole, cleared = 0
    while 0 <= (at := lseek(heap.descriptor, at, SEEK_DATA)) < end:
        hole = min(lseek(heap.descriptor, at, SEEK_HOLE), end)
        cleared += hole - at
        if hole < 0 or cleared > MOST_CLEARED:
            return False
        memset(<void*>heap.reach(at), 0, hole - at)
        at = hole
    return cleared != 0  # or else the kernel has not said where they are


@cython.final
cdef class Parts:
    """A range of every rank's part, as a Segment has it."""

    cdef Part own
    cdef list addresses
    cdef u64 skipped
    cdef readonly list sizes

    def address(self, int rank):
        return self.addresses[rank] + self.skipped


def join_parts(Part own, list processes, list offsets, int rank, u64 first):
    """The first so many bytes of each near rank's part, and the rest."""
    cdef Parts front = Parts(), back = Parts()
    cdef int local_rank = sum([process.heap is not None for process in processes[:rank]])
    cdef u64 address
    addresses = [0] * len(processes)
    for peer, process in enumerate(processes):
        if process.heap is not None:
            address = (<Arenas>process.heap).address_of(offsets[peer])
            own.marks.push_back(<u64*>address + local_rank)
            addresses[peer] = address + own.start
    front.own, front.addresses, front.sizes = own, addresses, [first] * len(processes)
    back.own, back.addresses, back.sizes = own, addresses, [own.nbytes - first] * len(processes)
    back.skipped = first
    return front, back
