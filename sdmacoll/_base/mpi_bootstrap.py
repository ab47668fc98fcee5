"""Set-up messages sent through MPI."""

import json
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from mpi4py import MPI

from .blocking import Wait, call_blocking
from .bootstrap import RECORD_BYTES, Bootstrap, Machines, grouped

T = TypeVar("T")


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


class MpiBootstrap(Bootstrap):
    """`comm` is private, and `wait` completes each MPI request."""

    def __init__(self, comm: MPI.Intracomm, wait: Wait) -> None:
        self.comm = comm
        self.rank = comm.rank
        self.size = comm.size
        self._wait = wait

    def share(self, value: Any) -> list[Any]:
        record = json.dumps(value).encode().ljust(RECORD_BYTES)
        assert len(record) == RECORD_BYTES
        records = bytearray(self.size * RECORD_BYTES)
        self._wait(self.comm.Iallgather(record, records))
        return [
            json.loads(records[start : start + RECORD_BYTES])
            for start in range(0, len(records), RECORD_BYTES)
        ]

    def share_bytes(self, data: bytes) -> list[bytes]:
        lengths = self.share(len(data))
        room = max(lengths)
        records = bytearray(self.size * room)
        self._wait(self.comm.Iallgather(data.ljust(room), records))
        return [bytes(records[rank * room : rank * room + n]) for rank, n in enumerate(lengths)]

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
