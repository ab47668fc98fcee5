"""Sets a communicator up through torch's store, for ranks that no MPI launcher started."""

import hashlib
import itertools
import json
import secrets
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch.distributed as dist
from mpi4py import MPI

from .._api.comm import Comm, unconnected
from .._api.connection import Connection, Options
from .._base.bootstrap import Bootstrap, Machines, grouped
from .._base.cpus import kernel_id
from .._base.errors import Error, PeerLostError, TimeoutError
from .._core.runtime.wait import wait_until
from .._memory.processes import HOST
from ._losses import find_loss

_LONGEST_PAUSE = 0.05  # between two questions to the store, which all ranks share


class StoreBootstrap(Bootstrap):
    """In each exchange, rank 0 collects the others' keys and publishes them as one.

    `names` are the ranks' numbers in torch's default group.
    """

    def __init__(self, store: dist.Store, rank: int, names: Sequence[int], timeout: float) -> None:
        self.rank, self.size, self.timeout = rank, len(names), timeout
        self._store, self._names, self._numbers = store, names, itertools.count()

    def share(self, value: Any) -> list[Any]:
        return list(map(json.loads, self.share_bytes(json.dumps(value).encode())))

    def share_bytes(self, data: bytes) -> list[bytes]:
        name, lengths = str(next(self._numbers)), struct.Struct(f"{self.size}Q")
        self._store.set(self._keys(name)[self.rank], data)
        if self.rank == 0:
            self._wait(lambda: self._store.check(self._keys(name)), name)
            parts = self._store.multi_get(self._keys(name))
            self._store.set(name, lengths.pack(*map(len, parts)) + b"".join(parts))
            return list(parts)
        self._wait(lambda: self._store.check([name]), name)
        whole = self._store.get(name)
        ends = itertools.accumulate(lengths.unpack_from(whole), initial=lengths.size)
        return [whole[start:end] for start, end in itertools.pairwise(ends)]

    def within(self, group: int) -> AbstractContextManager[Bootstrap]:
        members = [rank for rank, theirs in enumerate(self.share(group)) if theirs == group]
        store = dist.PrefixStore(f"{next(self._numbers)}.{group}", self._store)
        names = [self._names[rank] for rank in members]
        part = StoreBootstrap(store, members.index(self.rank), names, self.timeout)
        return nullcontext(part)

    def machines(self) -> Machines:
        return grouped(self.share(f"{HOST} {kernel_id()}"))

    @contextmanager
    def meeting(self) -> Iterator["StoreBootstrap"]:
        """The store may be rank 0's, which so must not leave while others still read it."""
        try:
            yield self
        except dist.DistError as error:
            raise PeerLostError(
                f"{self._doing()} lost torch's store, whose process may have ended: {error}"
            ) from None
        name = str(next(self._numbers))
        self._store.set(self._keys(name)[self.rank], "")
        if self.rank == 0:
            self._wait(lambda: self._store.check(self._keys(name)), name)

    def take_fresh_keys(self) -> None:
        """A store outlives a restart or `destroy_process_group`, and names are used again. So the
        new keys start with a digest of a new word from each rank, which each has confirmed."""
        store, word, digest = self._store, secrets.token_hex(8), ""
        store.set(self._keys("word")[self.rank], word)

        def have_all_confirmed() -> bool:
            nonlocal digest
            if self.rank == 0 and store.check(self._keys("word")):
                store.set("words", b"".join(store.multi_get(self._keys("word"))))
            if not store.check(["words"]) or word.encode() not in (words := store.get("words")):
                return False
            digest = hashlib.sha256(words).hexdigest()[:16]
            store.set(self._keys(digest)[self.rank], "")
            if self.rank == 0 and store.check(self._keys(digest)):
                store.set(digest, "")
            return bool(store.check([digest]))

        self._wait(have_all_confirmed, "word")
        self._store = dist.PrefixStore(f"{digest}.", store)

    def _keys(self, name: str) -> list[str]:
        return [f"{name}/{rank}" for rank in range(self.size)]

    def _doing(self) -> str:
        return f"sdmacoll's set-up of a process group on rank {self._names[self.rank]}"

    def _wait(self, is_over: Callable[[], bool], name: str) -> None:
        began = time.monotonic()

        def ask() -> bool:
            time.sleep(min((time.monotonic() - began) / 8, _LONGEST_PAUSE))
            return is_over()

        try:
            what = f"{self._doing()} is waiting for its other ranks"
            wait_until(ask, what, self.timeout, lambda: find_loss(self._names, self._doing()))
        except TimeoutError as error:
            keys = zip(self._names, self._keys(name), strict=True)
            if absent := [rank for rank, key in keys if not self._store.check([key])]:
                raise TimeoutError(f"{error} Ranks {absent} have not come.") from None
            raise


class StoreComm(Comm):
    """Its MPI handle is null, so no call can fall back to an MPI that lacks the other ranks."""

    _boot: StoreBootstrap

    @classmethod
    def set_up(
        cls, store: dist.Store, rank: int, names: Sequence[int], timeout: float
    ) -> "StoreComm":
        if MPI.Query_thread() != MPI.THREAD_MULTIPLE:
            raise Error(
                "without an MPI launcher, sdmacoll needs MPI_THREAD_MULTIPLE; leave "
                "mpi4py.rc.thread_level at 'multiple'"
            )
        self = unconnected(cls, None)
        self._options = Options.checked(timeout, "auto")
        self._boot = StoreBootstrap(store, rank, names, timeout)
        with self._boot.meeting() as boot:
            boot.take_fresh_keys()
            self._connection = Connection.set_up(boot, self._options, self.p2p)
        self._calls = self._connection.calls
        return self

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._boot.rank

    @property
    def size(self) -> int:  # type: ignore[override]
        return self._boot.size

    def _set_timeout(self, timeout: float) -> None:
        super()._set_timeout(timeout)
        self._boot.timeout = timeout

    def _meet_again(self, of: str) -> AbstractContextManager[Bootstrap]:
        return self._boot.meeting()
