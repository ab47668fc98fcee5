"""Windows through MPI's one-sided calls."""

import os
from collections.abc import Callable
from functools import partial

import numpy as np
from mpi4py import MPI

from ..._base.errors import Error
from ..._ucx.remote_operations import UPDATES, Atomic
from .. import explain
from ..byte_messages import Bytes, byte_message
from ..wait import wait_request, wait_until
from .notices import Notices

_COUNTER_BYTES = 8


class MpiWindow:
    """Each rank exposes its counters, then its array. It owns `comm`."""

    def __init__(
        self,
        comm: MPI.Intracomm,
        nbytes: int,
        signals: int,
        timeout: float | None,
        notices: Notices,
    ) -> None:
        self._comm, self._timeout, self._notices = comm, timeout, notices
        self._rank, self._signals = comm.rank, signals
        self._data_offset = -(-comm.size * signals * _COUNTER_BYTES // 64) * 64
        memory = np.zeros(self._data_offset + nbytes, np.uint8)
        self.local = memory[self._data_offset :]
        self._operands: list[object] = []  # kept after a timeout, when MPI may still use them
        self._window = MPI.Win.Create(memory, comm=comm)
        self._window.Lock_all(MPI.MODE_NOCHECK)
        self._pid = os.getpid()
        _open_windows.add(self)

    def is_parents(self) -> bool:
        return os.getpid() != self._pid

    def check_open(self) -> None:
        if self.is_parents():
            raise Error(explain.inherited("window"))

    def put(self, source: Bytes, peer: int, offset: int, signal: int) -> None:
        with byte_message(source) as message:
            self._window.Put(message, peer, (self._data_offset + offset, message[1], message[2]))
        if signal >= 0:
            self._window.Flush(peer)  # the data lands before the counter moves
            one = np.ones(1, np.uint64)
            self._window.Accumulate(one, peer, self._counter(self._rank, signal))
            self._window.Flush(peer)

    def get(self, target: Bytes, peer: int, offset: int) -> None:
        with byte_message(target) as message:
            self._window.Get(message, peer, (self._data_offset + offset, message[1], message[2]))

    def atomic(self, peer: int, atomic: Atomic) -> int:
        """All by compare-and-swap, since MPI does not promise that different operations on a word
        are atomic together, and Open MPI 5.0 gets 64-bit bitwise ones wrong."""
        update, guess = UPDATES[atomic.update], atomic.expected
        while True:
            new = update(guess, atomic.value, atomic.expected) % (1 << 8 * atomic.width)
            old = self._compare_swap(peer, atomic, guess, new)
            if old == guess or atomic.update == "compare_swap":
                return old
            guess = old

    def quiet(self) -> None:
        self._window.Flush_all()

    def wait_signal(self, peer: int, count: int, signal: int, timeout: float | None) -> None:
        value = np.zeros(1, np.uint64)

        def has_come() -> bool:
            counter = self._counter(peer, signal)
            self._window.Fetch_and_op(value.copy(), value, self._rank, counter, MPI.NO_OP)
            self._window.Flush(self._rank)
            return int(value[0]) >= count

        what, find_loss = self._wait_for(peer, f"wait_signal for count {count} of signal {signal}")
        wait_until(has_come, what, timeout, find_loss)
        self._window.Sync()

    def close(self) -> None:
        what, find_loss = self._wait_for(MPI.ANY_SOURCE, "closing a window")
        wait_request(self._comm.Ibarrier(), what, self._timeout, find_loss)  # Free has no limit
        self._window.Unlock_all()
        self._window.Free()
        self._comm.Free()
        _open_windows.remove(self)

    def _compare_swap(self, peer: int, word: Atomic, expected: int, desired: int) -> int:
        words = np.array([[desired], [expected], [0], [0]], f"u{word.width}")
        start = self._data_offset + word.start
        self._operands.append(words)
        self._window.Compare_and_swap(words[0], words[1], words[2], peer, start)
        # That has no request, so a read behind it gives the wait a deadline.
        request = self._window.Rget_accumulate(words[0], words[3], peer, start, MPI.NO_OP)
        what, find_loss = self._wait_for(peer, "an atomic")
        wait_request(request, what, self._timeout, find_loss)
        self._window.Flush(peer)
        self._operands.pop()
        return int(words[2, 0])

    def _wait_for(self, peer: int, call: str) -> tuple[str, Callable[[], Error | None]]:
        """A window stays usable when its communicator fails, so only an exit ends the wait."""
        doing = f"{call} on rank {self._rank}"
        awaited = "the other ranks" if peer == MPI.ANY_SOURCE else self._notices.name(peer)
        find_loss = partial(self._notices.loss_of, peer, doing, only_exits=True)
        return f"{doing} is waiting for {awaited}", find_loss

    def _counter(self, writer: int, signal: int) -> int:
        return (writer * self._signals + signal) * _COUNTER_BYTES


# Freeing is collective, so a window that is merely dropped must keep its memory.
_open_windows: set[MpiWindow] = set()
