"""Workloads that sum float32, with whole numbers so that every order gives the same result."""

from itertools import repeat
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from .gpu_bytes import GpuBytes, readable, writable
from .workloads import Allocator, Workload, pattern, uneven

_PIECE = 32 << 10  # elements that are made and checked at a time


def _addends(start: int, count: int, rank: int, turn: int) -> NDArray[np.float32]:
    words = pattern(4 * start, 4 * (start + count), rank, turn).view(np.uint32)
    return (words >> 22).astype(np.float32)


def _floats(data: Any) -> Any:
    return [data, MPI.FLOAT] if isinstance(data, GpuBytes) else data.view(np.float32)


class Sum(Workload):
    """This rank's result is `count` elements, from element `first` of the `total` in each input."""

    def __init__(
        self, comm: MPI.Intracomm, allocate: Allocator, total: int, first: int, count: int
    ) -> None:
        super().__init__(comm, [4 * count], allocate, 4 * total)
        self._first = first
        self.buffers: tuple[Any, ...] = _floats(self.input), _floats(self.output)

    def run_touching(self, times: int) -> None:
        (send, recv, *_), one = self.buffers, np.float32(1)
        for _ in repeat(None, times):
            np.add(send, one, out=send)
            self.run(1)
            recv.max(initial=0)
        self._touches += times

    def refill(self) -> None:
        self._turn += 1
        self._touches = 0
        with writable(self.input) as data:
            for start in range(0, len(data) // 4, _PIECE):
                piece = data.view(np.float32)[start : start + _PIECE]
                piece[:] = _addends(start, len(piece), self.comm.rank, self._turn)

    def first_error(self) -> str | None:
        output, size = readable(self.output).view(np.float32), self.comm.size
        for start in range(0, len(output), _PIECE):
            got = output[start : start + _PIECE]
            expected = np.full_like(got, self._touches * size)
            for rank in range(size):
                expected += _addends(self._first + start, len(got), rank, self._turn)
            if not np.array_equal(got, expected):
                at = int(np.argmax(got != expected))
                return (
                    f"rank {self.comm.rank}, round {self._turn}: element {start + at} of the sum "
                    f"is {got[at]}, not {expected[at]}"
                )
        return None

    def floors(self) -> list[Workload]:
        return []


class Allreduce(Sum):
    def __init__(self, comm: MPI.Intracomm, nbytes: int, allocate: Allocator) -> None:
        count = -(-nbytes // 4)
        super().__init__(comm, allocate, count, 0, count)

    def run(self, times: int) -> None:
        comm, (send, recv) = self.comm, self.buffers
        for _ in repeat(None, times):
            comm.Allreduce(send, recv)

    def bus_share(self) -> float:
        return 2 * super().bus_share()

    def floors(self) -> list[Workload]:
        """Reducing a slice from every input into every output moves the bytes of one copy."""
        return Workload.floors(self)


class Reduce(Sum):
    def __init__(self, comm: MPI.Intracomm, nbytes: int, allocate: Allocator) -> None:
        count = -(-nbytes // 4)
        super().__init__(comm, allocate, count, 0, count * (comm.rank == 0))

    def run(self, times: int) -> None:
        comm, (send, recv) = self.comm, self.buffers
        for _ in repeat(None, times):
            comm.Reduce(send, recv)

    def bus_share(self) -> float:
        return 1.0


class ReduceScatterBlock(Sum):
    """Each rank's result has `nbytes`."""

    def __init__(self, comm: MPI.Intracomm, nbytes: int, allocate: Allocator) -> None:
        count = -(-nbytes // 4)
        super().__init__(comm, allocate, count * comm.size, count * comm.rank, count)

    def run(self, times: int) -> None:
        comm, (send, recv) = self.comm, self.buffers
        for _ in repeat(None, times):
            comm.Reduce_scatter_block(send, recv)

    def bus_share(self) -> float:
        return self.comm.size - 1


class ReduceScatter(Sum):
    def __init__(self, comm: MPI.Intracomm, nbytes: int, allocate: Allocator) -> None:
        shares = [-(-uneven(nbytes, rank, comm.size) // 4) for rank in range(comm.size)]
        super().__init__(comm, allocate, sum(shares), sum(shares[: comm.rank]), shares[comm.rank])
        self.buffers += (shares,)

    def run(self, times: int) -> None:
        comm, (send, recv, shares) = self.comm, self.buffers
        for _ in repeat(None, times):
            comm.Reduce_scatter(send, recv, shares)

    def bus_share(self) -> float:
        return self.comm.size - 1
