"""Set-up messages between the ranks of a communicator."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from .errors import Error, PeerLostError, SetupError, TimeoutError

T = TypeVar("T")
Machines = Sequence[Sequence[int]]  # the ranks of each, in order of their lowest

RECORD_BYTES = 1024


def shortened(text: str) -> str:
    """As much of it as fits a record."""
    while len(json.dumps(text)) > RECORD_BYTES - 64:
        text = text[: len(text) * 7 // 8]
    return text


def grouped(labels: Sequence[object]) -> Machines:
    """The ranks that have each label."""
    groups: dict[object, list[int]] = {}
    for rank, label in enumerate(labels):
        groups.setdefault(label, []).append(rank)
    return list(groups.values())


class Bootstrap(ABC):
    """Every method but `random_id` is collective."""

    rank: int
    size: int

    @abstractmethod
    def share(self, value: Any) -> list[Any]:
        """Return every rank's `value`, which is JSON data that fits a record."""

    @abstractmethod
    def share_bytes(self, data: bytes) -> list[bytes]:
        """Likewise for bytes of any length."""

    @abstractmethod
    def within(self, group: int) -> AbstractContextManager["Bootstrap"]:
        """Exchanges among the ranks that name the same group."""

    @abstractmethod
    def machines(self) -> Machines: ...

    def random_id(self) -> int:
        """For a record. Only rank 0's counts; the others give 0, which compresses well."""
        return secrets.randbits(62) if self.rank == 0 else 0

    def attempt(self, what: str, action: Callable[[], T]) -> list[T]:
        """Run `action` on every rank and share its results. If one fails, all raise."""
        try:
            outcome = {"result": action()}
        except (PeerLostError, TimeoutError):  # of an exchange inside, so this one would fail too
            raise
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
