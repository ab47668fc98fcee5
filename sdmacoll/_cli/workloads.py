"""The operations that the commands run, with data that changes and results that are checked."""

from collections.abc import Callable, Iterator
from copy import copy
from functools import lru_cache
from itertools import accumulate, repeat
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from .._api.arrays import empty
from .._memory.memfile import require_memory
from .._transport.shm.copy import LocalCopy
from .gpu_bytes import GpuBytes, readable, writable

Bytes = NDArray[np.uint8]
Allocator = Callable[[int, type], Any]  # it gives a NumPy array or GpuBytes

_PIECE_BYTES = 128 << 10  # data is made and checked in pieces that stay in cache
_SPOIL_STRIDE = 4099  # a prime, and sparse enough to leave the caches as they were
_WORD_STEP = 2654435761


@lru_cache(maxsize=8)
def _ramp(count: int) -> NDArray[np.uint32]:
    return np.arange(count, dtype=np.uint32) * np.uint32(_WORD_STEP)


def pattern(start: int, end: int, rank: int, turn: int) -> Bytes:
    """Bytes that depend on the index, the rank and the turn."""
    first = start // 4 * _WORD_STEP + rank * 0x01010123 + turn * 0x3B9ACA07 + 1
    words = _ramp(-(-end // 4) - start // 4) + np.uint32(first % 2**32)
    return words.view(np.uint8)[start % 4 :][: end - start]


def uneven(nbytes: int, index: int, size: int) -> int:
    """From half of `nbytes` at the first index to one and a half at the last."""
    return nbytes // 2 + nbytes * index // (size - 1) if size > 1 else nbytes


def _pieces(
    data: Bytes, rank: int, turn: int, skipped: int = 0
) -> Iterator[tuple[int, Bytes, Bytes]]:
    """The start of each piece of `data`, the piece, and what it should hold."""
    for start in range(0, len(data), _PIECE_BYTES):
        piece = data[start : start + _PIECE_BYTES]
        yield start, piece, pattern(skipped + start, skipped + start + len(piece), rank, turn)


class Workload:
    """Each rank ends with `counts[i]` bytes from each rank `sources()[i]`, end to end, in
    `output`. Its own input has `counts[rank]` bytes, unless `sent` says otherwise."""

    legs = 1  # a call's time is divided by this

    def __init__(
        self, comm: MPI.Intracomm, counts: list[int], allocate: Allocator, sent: int | None = None
    ) -> None:
        sent = counts[comm.rank] if sent is None else sent
        require_memory(sent + sum(counts))
        self.comm = comm
        self.counts = counts
        self.input = allocate(sent, np.uint8)
        self.output = allocate(sum(counts), np.uint8)
        self._turn = self._touches = 0

    def run(self, times: int) -> None:
        """Make the call as a user would write it."""
        raise NotImplementedError

    def run_touching(self, times: int) -> None:
        """Rewrite the input before each call, and read the output after it."""
        one = np.uint8(1)
        for _ in repeat(None, times):
            np.add(self.input, one, out=self.input)
            self.run(1)
            self.output.max(initial=0)
        self._touches += times

    def refill(self) -> None:
        self._turn += 1
        self._touches = 0
        with writable(self.input) as data:
            for _, piece, values in _pieces(data, self.comm.rank, self._turn):
                piece[:] = values

    def spoil(self) -> None:
        """Make a right output wrong, so that a later check shows that later calls did the work."""
        if self.output is not self.input:
            with writable(self.output) as data:
                data[::_SPOIL_STRIDE] ^= 0xFF

    def sources(self) -> list[int]:
        return list(range(len(self.counts)))

    def skipped(self, source: int) -> int:
        """Where our block starts in that rank's input."""
        return 0

    def first_error(self) -> str | None:
        starts, output = accumulate(self.counts, initial=0), readable(self.output)
        for source, count, start in zip(self.sources(), self.counts, starts, strict=False):
            block = output[start : start + count]
            for offset, got, expected in _pieces(block, source, self._turn, self.skipped(source)):
                expected += np.uint8(self._touches % 256)
                if not np.array_equal(got, expected):
                    at = int(np.argmax(got != expected))
                    return (
                        f"rank {self.comm.rank}, round {self._turn}: byte {offset + at} of rank "
                        f"{source}'s block is {got[at]}, not {expected[at]}"
                    )
        return None

    def bus_share(self) -> float:
        """Bus bandwidth over algorithm bandwidth, as nccl-tests define them."""
        return (self.comm.size - 1) / self.comm.size

    def floors(self) -> list["Workload"]:
        """The same work without communication. The floor is the fastest of them."""
        blocks = sum(count > 0 for count in self.counts)
        return local_copies(self.comm, sum(self.counts) // blocks, blocks) if blocks else []

    def close(self) -> None:
        """Collective."""


def as_int32(data: Bytes | GpuBytes, block: int) -> Any:
    return data if isinstance(data, GpuBytes) or block % 4 else data.view(np.int32)


class Allgather(Workload):
    def __init__(self, comm: MPI.Intracomm, nbytes: int, allocate: Allocator) -> None:
        super().__init__(comm, [nbytes] * comm.size, allocate)
        self.buffers = as_int32(self.input, nbytes), as_int32(self.output, nbytes)

    def run(self, times: int) -> None:
        comm, (send, recv) = self.comm, self.buffers
        for _ in repeat(None, times):
            comm.Allgather(send, recv)


class Iallgather(Allgather):
    def run(self, times: int) -> None:
        comm, (send, recv) = self.comm, self.buffers
        for _ in repeat(None, times):
            comm.Iallgather(send, recv).Wait()


class Allgatherv(Workload):
    def __init__(self, comm: MPI.Intracomm, nbytes: int, allocate: Allocator) -> None:
        counts = [uneven(nbytes, rank, comm.size) for rank in range(comm.size)]
        super().__init__(comm, counts, allocate)

    def run(self, times: int) -> None:
        comm, send, recv, counts = self.comm, self.input, self.output, self.counts
        for _ in repeat(None, times):
            comm.Allgatherv(send, [recv, counts])


class Bcast(Workload):
    def __init__(self, comm: MPI.Intracomm, nbytes: int, allocate: Allocator) -> None:
        super().__init__(comm, [nbytes] + [0] * (comm.size - 1), allocate)
        if comm.rank == 0:
            self.output = self.input
        self._buffer = as_int32(self.output, nbytes)

    def run(self, times: int) -> None:
        comm, buffer = self.comm, self._buffer
        for _ in repeat(None, times):
            comm.Bcast(buffer, 0)

    def bus_share(self) -> float:
        return 1.0


class Barrier(Workload):
    def __init__(self, comm: MPI.Intracomm, nbytes: int, allocate: Allocator) -> None:
        super().__init__(comm, [0] * comm.size, allocate)

    def run(self, times: int) -> None:
        comm = self.comm
        for _ in repeat(None, times):
            comm.Barrier()


class Floor(Workload):
    """No communication: each rank fills an output of `blocks` blocks from its own input."""

    _copy: LocalCopy

    def __init__(self, comm: MPI.Intracomm, nbytes: int, blocks: int) -> None:
        super().__init__(comm, [nbytes] * blocks, empty, nbytes)

    def streaming(self, blocks: int) -> "Floor":
        """A floor on the same arrays, whose stores to that many blocks bypass the cache."""
        floor = copy(self)
        floor._copy = LocalCopy(self.output.reshape(len(self.counts), -1), self.input, blocks)
        return floor

    def run(self, times: int) -> None:
        local = self._copy
        for _ in repeat(None, times):
            local.run()

    def sources(self) -> list[int]:
        return [self.comm.rank] * len(self.counts)


def local_copies(comm: MPI.Intracomm, nbytes: int, blocks: int) -> list[Workload]:
    floor = Floor(comm, nbytes, blocks)
    return [floor.streaming(count) for count in sorted({0, blocks - 1, blocks})]
