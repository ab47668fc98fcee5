"""Set-up messages sent through MPI."""

import json
import zlib
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np
from mpi4py import MPI

from . import lifecycle
from .blocking import Wait, call_blocking
from .bootstrap import RECORD_BYTES, Bootstrap, Machines, grouped

T = TypeVar("T")

MOST_UNCOMPRESSED = 128  # ranks; up to here, one collective of MPI's is sooner done


def ranks_in(whole: MPI.Comm, part: MPI.Comm | MPI.Group) -> list[int]:
    """Of each of the part's ranks, or MPI.UNDEFINED."""
    groups = part.Dup() if isinstance(part, MPI.Group) else part.Get_group(), whole.Get_group()
    try:  # in MPICH 5.0, the group of a grid or graph still has the ranks that it left out
        ranks = groups[0].Translate_ranks(range(part.size), groups[1])
        return [rank if rank < whole.size else MPI.UNDEFINED for rank in ranks]
    finally:
        for group in groups:
            group.Free()


def machines_of(comm: MPI.Intracomm) -> Machines:
    """Collective. It avoids mpi4py's reductions of objects, which duplicate the communicator under
    a lock that all threads share, and so can deadlock."""
    machine = comm.Split_type(MPI.COMM_TYPE_SHARED)
    lowest = array("i", [min(ranks_in(comm, machine))]) * comm.size
    machine.Free()
    comm.Allgather(MPI.IN_PLACE, lowest)
    return grouped(lowest)


def compressed(records: list[bytes]) -> bytes:
    return zlib.compress(array("I", map(len, records)).tobytes() + b"".join(records))


def _expanded(message: memoryview, count: int) -> list[bytes]:
    data = zlib.decompressobj().decompress(message)
    ends = accumulate(array("I", data[: 4 * count]), initial=4 * count)
    return [data[start:end] for start, end in pairwise(ends)]


class MpiBootstrap(Bootstrap):
    """`comm` is private, and `wait` completes each MPI request."""

    def __init__(self, comm: MPI.Intracomm, wait: Wait) -> None:
        self.comm = comm
        self.rank = comm.rank
        self.size = comm.size
        self._wait = wait

    def share(self, value: Any) -> list[Any]:
        return list(map(json.loads, self._gather(json.dumps(value).encode(), RECORD_BYTES)))

    def share_bytes(self, data: bytes) -> list[bytes]:
        return self._gather(data, max(self.share(len(data))))

    def _gather(self, record: bytes, longest: int) -> list[bytes]:
        assert len(record) <= longest
        if self.size > MOST_UNCOMPRESSED:
            return self._gather_compressed(record, longest)
        rows = np.zeros(self.size, [("length", "u4"), ("data", "u1", (longest,))])
        rows["length"][self.rank] = len(record)
        rows["data"][self.rank, : len(record)] = np.frombuffer(record, np.uint8)
        self._wait(self.comm.Iallgather(MPI.IN_PLACE, rows.view(np.uint8)))
        return [data[:length].tobytes() for length, data in rows]

    def _gather_compressed(self, record: bytes, longest: int) -> list[bytes]:
        """Bruck's allgather. The ranks' records are nearly the same, so each adds a few bytes."""
        records = [record]  # of this rank and the next ones
        while (have := len(records)) < self.size:
            count = min(have, self.size - have)
            room = np.empty(2 * count * (longest + 8) + 64, np.uint8)
            requests = (
                self.comm.Irecv(room, (self.rank + have) % self.size),
                self.comm.Isend(compressed(records[:count]), (self.rank - have) % self.size),
            )
            try:
                for request in requests:
                    self._wait(request)
            except BaseException:
                lifecycle.keep(requests)
                raise
            records += _expanded(room.data, count)
        return records[self.size - self.rank :] + records[: self.size - self.rank]

    def blocking(self, action: Callable[[MPI.Intracomm], T]) -> T:
        """Make blocking MPI calls on the communicator, and wait for them as for a request."""
        return call_blocking(self.comm, lambda: action(self.comm), self._wait)

    @contextmanager
    def within(self, group: int) -> Iterator[Bootstrap]:
        part = self.blocking(lambda comm: comm.Split(group, self.rank))
        try:
            yield MpiBootstrap(MPI.Intracomm(part), self._wait)
        finally:
            part.Free()

    def machines(self) -> Machines:
        return self.blocking(machines_of)
