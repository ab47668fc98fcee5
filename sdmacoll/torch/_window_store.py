"""A torch store with no socket, through which groups of other backends meet under mpirun."""

import json
import threading
from collections.abc import Sequence
from datetime import timedelta
from functools import partial

import numpy as np
import torch.distributed as dist

from .._api.comm import Comm
from .._base.errors import Error
from .._core.runtime.wait import wait_until
from ._losses import find_loss

LOG_BYTES = 8 << 20
_WORD = 8


class WindowStore(dist.Store):
    """Rank 0's window holds a log of changes, which each rank replays into a table of its own.

    The log's first word counts the words that are taken. A record is its length, written last, and
    then its JSON.
    """

    def __init__(self, comm: Comm, timeout: timedelta) -> None:
        super().__init__()
        self.set_timeout(timeout)
        self._window = comm.window(LOG_BYTES // _WORD * (comm.rank == 0), np.uint64)
        self._log, self._next = self._window.remote(0), 1
        self._ranks = range(comm.size)
        self._table: dict[str, bytes] = {}
        self._lock = threading.RLock()

    def set(self, key: str, value: str | bytes) -> None:
        self._change("set", key, _text(value))

    def add(self, key: str, amount: int) -> int:
        return int(self._change("add", key, str(amount)))

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        return self._change("compare_set", key, _text(desired), _text(expected))

    def delete_key(self, key: str) -> bool:
        return bool(self._change("delete", key, ""))

    deleteKey = delete_key  # as torch's C++ looks it up

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._table[key]

    def check(self, keys: Sequence[str]) -> bool:
        with self._lock:
            while self._replay_one() is not None:
                pass
            return all(key in self._table for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        what = f"torch's store is waiting for the keys {list(keys)[:8]}"
        seconds = (timeout or self.timeout).total_seconds()
        loss = partial(find_loss, self._ranks, "a wait in torch's store")
        wait_until(lambda: self.check(keys), what, seconds, loss)

    def num_keys(self) -> int:
        self.check([])
        return len(self._table)

    getNumKeys = num_keys

    def clone(self) -> "WindowStore":
        return self

    def _change(self, *record: str) -> bytes:
        """Returns its outcome, which follows from the records before it."""
        data = json.dumps(record).encode()
        words = np.frombuffer(data + b" " * (-len(data) % _WORD), np.uint64)
        outcome = b""

        def has_replayed() -> bool:
            nonlocal outcome
            while self._next <= start and (latest := self._replay_one()) is not None:
                outcome = latest
            return self._next > start

        with self._lock:
            start = 1 + int(self._log.atomic_fetch_add(0, 1 + len(words)))
            if (start + len(words) + 2) * _WORD > LOG_BYTES:
                raise Error(
                    f"torch's store has taken its {LOG_BYTES} bytes. For a larger one, start with "
                    'sdmacoll.torch.init_process_group("gloo"), and make ours with new_group'
                )
            self._log.put(words, start + 1)
            self._log.atomic_swap(start, len(words))
            what = "torch's store is waiting for another rank to finish a change"
            wait_until(has_replayed, what, self.timeout.total_seconds())
        return outcome

    def _replay_one(self) -> bytes | None:
        if not (length := int(self._log.atomic_fetch_add(self._next, 0))):
            return None
        self._log.get(words := np.empty(length, np.uint64), self._next + 1)
        self._next += 1 + length
        kind, key, *texts = json.loads(words.tobytes())
        value, *expected = (str.encode(text, "latin-1") for text in texts)
        if kind == "delete":
            return b"1" * (self._table.pop(key, None) is not None)
        if kind == "add":
            value = b"%d" % (int(self._table.get(key, 0)) + int(value))
        if expected and expected[0] != self._table.get(key, b""):
            return self._table.get(key, expected[0])
        self._table[key] = value
        return value


def _text(value: str | bytes) -> str:
    return (value.encode() if isinstance(value, str) else bytes(value)).decode("latin-1")
