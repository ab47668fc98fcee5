"""Memory that all ranks of a communicator or window map, with one part for each."""

import contextlib
import functools
import mmap
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from .._base.bootstrap import Bootstrap
from .handover import hand_over
from .mapping import Mapping
from .memfile import MemoryFile, require_memory

# A communicator's part grows with the ranks, by channels and staging of which most are never used.
_MOST_RESERVED = 1 << 20


@dataclass(frozen=True)
class Segment:
    """The kernel frees it when the last rank lets go, so leaving needs no agreement."""

    mapping: Mapping
    offsets: list[int]  # of each rank's part
    sizes: list[int]

    def address(self, rank: int) -> int:
        return self.mapping.address + self.offsets[rank]

    def among(self, ranks: list[int], size: int) -> "Segment":
        """The same parts, as those of `ranks` in a communicator of `size`."""
        offsets, sizes = [0] * size, [0] * size
        for rank, offset, nbytes in zip(ranks, self.offsets, self.sizes, strict=True):
            offsets[rank], sizes[rank] = offset, nbytes
        return Segment(self.mapping, offsets, sizes)

    def split(self, nbytes: int) -> tuple["Segment", "Segment"]:
        """The first `nbytes` of every part, and the rest."""
        front = Segment(self.mapping, self.offsets, [nbytes] * len(self.sizes))
        offsets = [offset + nbytes for offset in self.offsets]
        return front, Segment(self.mapping, offsets, [size - nbytes for size in self.sizes])


def create_segment(boot: Bootstrap, part_bytes: list[int], user_visible: bool = False) -> Segment:
    """Collective: zero-filled memory. Each rank reserves its own part, on its own NUMA node.

    Of a long part that is not the user's, it reserves the start. The rest gets pages as it is used.
    """
    sizes = [-(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE for nbytes in part_bytes]
    *offsets, total = accumulate(sizes, initial=0)
    most = total if user_visible or may_refuse_pages() else _MOST_RESERVED
    mappings: list[Mapping] = []

    def create() -> MemoryFile | None:
        if boot.rank != 0:
            return None
        require_memory(sum(min(nbytes, most) for nbytes in sizes))
        return MemoryFile.create("segment")

    def attach() -> None:
        file.reserve(offsets[boot.rank], min(sizes[boot.rank], most))
        if boot.rank == 0 and sizes[-1] > most:
            file.reserve(total - 1, 1)  # which gives the file its length
        mappings.append(Mapping(file, 0, total, user_visible))

    file, _ = hand_over(boot, create)[0]
    boot.attempt("reserve shared memory", attach)
    return Segment(mappings[0], offsets, sizes)


@functools.cache
def may_refuse_pages() -> bool:
    """Only under strict accounting can the first touch of a memory file's page end in SIGBUS."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2"
    return True
