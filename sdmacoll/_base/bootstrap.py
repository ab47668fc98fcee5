"""Set-up messages between the ranks of a communicator, sent through MPI."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from mpi4py import MPI

from .blocking import Wait, call_blocking
from .errors import Error, SetupError

T = TypeVar("T")

_RECORD_BYTES = 1024


def shortened(text: str) -> str:
    """As much of it as fits a record."""
    while len(json.dumps(text)) > _RECORD_BYTES - 64:
        text = text[: len(text) * 7 // 8]
    return text


def ranks_in(whole: MPI.Comm, part: MPI.Comm | MPI.Group) -> list[int]:
    """Of each of the part's ranks, or MPI.UNDEFINED."""
    groups = part.Dup() if isinstance(part, MPI.Group) else part.Get_group(), whole.Get_group()
    try:  # in MPICH 5.0, the group of a grid or graph still has the ranks that it left out
        ranks = groups[0].Translate_ranks(range(part.size), groups[1])
        return [rank if rank < whole.size else MPI.UNDEFINED for rank in ranks]
    finally:
        for group in groups:
            group.Free()


class Bootstrap:
    """Collective exchanges on a private communicator. `wait` completes each MPI request."""

    def __init__(self, comm: MPI.Intracomm, wait: Wait) -> None:
        self.comm = comm
        self.rank = comm.rank
        self.size = comm.size
        self._wait = wait

    def share(self, value: Any) -> list[Any]:
        """Return every rank's `value`, which is a little JSON data."""
        record = json.dumps(value).encode().ljust(_RECORD_BYTES)
        assert len(record) == _RECORD_BYTES
        records = bytearray(self.size * _RECORD_BYTES)
        self._wait(self.comm.Iallgather(record, records))
        return [
            json.loads(records[start : start + _RECORD_BYTES])
            for start in range(0, len(records), _RECORD_BYTES)
        ]

    def share_bytes(self, data: bytes) -> list[bytes]:
        """Likewise for bytes of any length."""
        lengths = self.share(len(data))
        room = max(lengths)
        records = bytearray(self.size * room)
        self._wait(self.comm.Iallgather(data.ljust(room), records))
        return [bytes(records[rank * room : rank * room + n]) for rank, n in enumerate(lengths)]

    def blocking(self, action: Callable[[MPI.Intracomm], T]) -> T:
        """Make blocking MPI calls on the communicator, and wait for them as for a request."""
        return call_blocking(self.comm, lambda: action(self.comm), self._wait)

    @contextmanager
    def within(self, group: int) -> Iterator["Bootstrap"]:
        """Exchanges among the ranks that name the same group."""
        part = self.blocking(lambda comm: comm.Split(group, self.rank))
        try:
            yield Bootstrap(MPI.Intracomm(part), self._wait)
        finally:
            part.Free()

    def attempt(self, what: str, action: Callable[[], T]) -> list[T]:
        """Run `action` on every rank and share its results. If one fails, all raise."""
        try:
            outcome = {"result": action()}
        except (OSError, MemoryError, Error) as error:
            kind = "memory" if isinstance(error, MemoryError) else "system"
            outcomes = self.share({kind: shortened(str(error))})
        else:
            outcomes = self.share(outcome)
        for rank, theirs in enumerate(outcomes):
            for kind, exception in (("memory", MemoryError), ("system", SetupError)):
                if kind in theirs:
                    raise exception(f"rank {rank} could not {what}: {theirs[kind]}")
        return [theirs["result"] for theirs in outcomes]
