"""Workloads in which each block has one receiver: gathers, scatters and all-to-alls."""

from itertools import repeat
from typing import Any

from mpi4py import MPI

from .workloads import Allocator, Workload, as_int32, local_copies, uneven


class Personalized(Workload):
    """Rooted calls have root 0."""

    def __init__(self, comm: MPI.Intracomm, nbytes: int, allocate: Allocator) -> None:
        ranks, self._nbytes = range(comm.size), nbytes
        self.comm = comm
        counts = [self.block(peer, comm.rank) for peer in ranks]
        sent = [self.block(comm.rank, peer) for peer in ranks]
        super().__init__(comm, counts, allocate, sum(sent))
        self._messages = self.message(self.input, sent), self.message(self.output, counts)

    def block(self, sender: int, receiver: int) -> int:
        raise NotImplementedError

    def message(self, data: Any, counts: list[int]) -> Any:
        return as_int32(data, self._nbytes)

    def run(self, times: int) -> None:
        call, (send, recv) = getattr(self.comm, type(self).__name__), self._messages
        for _ in repeat(None, times):
            call(send, recv)

    def skipped(self, source: int) -> int:
        return sum(self.block(source, earlier) for earlier in range(self.comm.rank))

    def floors(self) -> list[Workload]:
        return []


class Gather(Personalized):
    def block(self, sender: int, receiver: int) -> int:
        return self._nbytes * (receiver == 0)


class Scatter(Personalized):
    def block(self, sender: int, receiver: int) -> int:
        return self._nbytes * (sender == 0)

    def bus_share(self) -> float:
        return self.comm.size - 1


class Alltoall(Personalized):
    def block(self, sender: int, receiver: int) -> int:
        return self._nbytes

    def floors(self) -> list[Workload]:
        return local_copies(self.comm, len(self.input), 1) if self._nbytes else []


class Gatherv(Gather):
    def block(self, sender: int, receiver: int) -> int:
        return uneven(self._nbytes, sender, self.comm.size) * (receiver == 0)

    def message(self, data: Any, counts: list[int]) -> Any:
        return [data, counts] if data is self.output else data


class Scatterv(Scatter):
    def block(self, sender: int, receiver: int) -> int:
        return uneven(self._nbytes, receiver, self.comm.size) * (sender == 0)

    def message(self, data: Any, counts: list[int]) -> Any:
        return [data, counts] if data is self.input else data


class Alltoallv(Personalized):
    def block(self, sender: int, receiver: int) -> int:
        return uneven(self._nbytes, (sender + receiver) % self.comm.size, self.comm.size)

    def message(self, data: Any, counts: list[int]) -> Any:
        return [data, counts]
