"""A combining-tree barrier, for the ranks of a large machine.

A rank adds itself to its group's node, and the last to come goes on to the parent. The last at the
root releases all with one store. So no rank waits for a leader, which might have no CPU just then.
Each also adds a token, and the sum tells every rank whether all tokens were its own.
"""

cimport cython

from ..._base.lines cimport LINE_PAIR
from ..._base.native cimport load_system, ring_bell, store_system
from ..runtime.fences cimport SEQ_CST

from .groups import MOST_LEVELS


cdef extern from * nogil:
    u64 add_to "__atomic_add_fetch"(u64* word, u64 amount, int order) noexcept


cdef enum:  # the lines in each rank's memory; the middle two are used only in rank 0's
    NUMBER
    RELEASE
    BELL
    NODES  # and after them, in rank 0's, the operands

cdef enum:
    COUNT_BITS = 8


cdef u64 tree_bytes(int size) noexcept:
    return (NODES + MOST_LEVELS + (size * MOST_PACKED + LINE_PAIR - 1) // LINE_PAIR) * LINE_PAIR


@cython.final
cdef class CombiningTree:
    def __init__(self, int rank, list starts, list path, list positions):
        """`starts` are those of each rank's zeroed `tree_bytes`."""
        self.rank, self.positions = rank, positions
        self.operands = <char*><u64>(starts[0] + tree_bytes(0))
        self.release = <Release*><u64>(starts[0] + RELEASE * LINE_PAIR)
        self.bell = <Bell*><u64>(starts[0] + BELL * LINE_PAIR)
        for start in starts:
            self.numbers.push_back(<u64*><u64>(start + NUMBER * LINE_PAIR))
        for node in path:
            self.path.push_back(Node(
                <u64*><u64>(starts[node.owner] + (NODES + node.level) * LINE_PAIR), node.arrivals))

    cdef bint arrive(self, u64 token) noexcept nogil:
        """Returns whether this rank is the last, and so must `let_go`."""
        cdef Node node
        cdef u64 word
        self.number += 1
        self.total = token << COUNT_BITS
        for node in self.path:
            word = add_to(node.word, self.total + 1, SEQ_CST)
            if word % (1 << COUNT_BITS) < node.arrivals:
                store_system(self.numbers[self.rank], self.number)
                return False
            store_system(node.word, 0)  # nobody comes again before the release
            self.total = word - node.arrivals
        return True

    cdef void let_go(self) noexcept nogil:
        self.release.total = self.total
        store_system(&self.release.number, self.number)
        store_system(self.numbers[self.rank], self.number)
        ring_bell(self.bell)

    cdef bint is_unanimous(self, u64 token, u64 total) noexcept nogil:
        return (token << COUNT_BITS) * self.numbers.size() == total

    cdef void find_lacking(self, vector[int]& ranks) noexcept nogil:
        cdef size_t rank
        for rank in range(self.numbers.size()):
            if load_system(self.numbers[rank]) < self.number:
                ranks.push_back(rank)
