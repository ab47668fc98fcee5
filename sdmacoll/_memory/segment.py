"""Memory that all ranks of a communicator or window map, with one part for each."""

import mmap
from dataclasses import dataclass
from itertools import accumulate

from .._base.bootstrap import Bootstrap
from .handover import hand_over
from .mapping import Mapping
from .memfile import MemoryFile, require_memory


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
    """Collective: zero-filled memory. Each rank reserves its own part, on its own NUMA node."""
    sizes = [-(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE for nbytes in part_bytes]
    *offsets, total = accumulate(sizes, initial=0)
    files: list[MemoryFile] = []
    mappings: list[Mapping] = []

    def create() -> None:
        if boot.rank == 0:
            require_memory(total)
            files.append(MemoryFile.create("segment"))

    def attach() -> None:
        files[0].reserve(offsets[boot.rank], sizes[boot.rank])
        mappings.append(Mapping(files[0], 0, total, user_visible))

    boot.attempt("create shared memory", create)
    files += [file for file, _ in hand_over(boot, files[0] if files else None).values()]
    boot.attempt("reserve shared memory", attach)
    return Segment(mappings[0], offsets, sizes)
