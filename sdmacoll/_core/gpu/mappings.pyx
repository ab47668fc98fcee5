"""Where each rank has mapped the others' arenas, so that a grant can be a plain address.

Memory is granted only once every peer says that it has mapped it. So no kernel ever waits for a
mapping, which the runtime might not make while that kernel runs.
"""

cimport cython

from ..._base.native cimport load_system, store_system
from ..._gpu.device cimport MOST_ARENAS, OFFSET_BITS, arena_of, offset_of

from ..._gpu.remedies import OPEN


@cython.final
cdef class Mappings:
    def __init__(self, boot, Team team, context, lease):
        self.device, self.heaps = context.gpu.device, team.heaps
        self.rank, self.size = team.rank, team.size
        self.opened.resize(self.size)
        for table in context.share_on_host(boot, lease, self.size * MOST_ARENAS * 8):
            self.tables.push_back(<u64*><u64>table)
        boot.attempt("map its peers' GPU memory", self.first_refresh)

    def first_refresh(self):
        self.refresh()

    cdef int refresh(self) except -1:
        """Map the arenas that peers have made since. Any thread may call it."""
        cdef int peer, code
        cdef u64 index, base = 0
        for peer in range(self.size):
            while peer != self.rank and self.heaps[peer] != NULL and (
                    self.opened[peer] < self.device.count_arenas(self.heaps[peer])):
                index = self.opened[peer]
                with nogil:
                    code = self.device.reach(self.heaps[peer], (index + 1) << OFFSET_BITS, &base)
                self.device.runtime.check(
                    code, f"opening rank {peer}'s GPU memory", OPEN[self.device.runtime.vendor])
                store_system(self.tables[self.rank] + peer * MOST_ARENAS + index, base)
                self.opened[peer] = max(self.opened[peer], index + 1)
        return 0

    cdef bint is_mapped_by_all(self, u64 place) noexcept:
        cdef int peer
        for peer in range(self.size):
            if (peer != self.rank and self.heaps[peer] != NULL
                    and self.address_for(peer, place) == offset_of(place)):
                return False
        return True

    cdef u64 address_for(self, int peer, u64 place) noexcept:
        """Of one of our places."""
        cdef const u64* base = self.tables[peer] + self.rank * MOST_ARENAS + arena_of(place)
        return load_system(base) + offset_of(place)
