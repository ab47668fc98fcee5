"""Collectives and windows through MPI, for communicators that our transports cannot serve."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from .._base.errors import Error
from .datatypes import LARGEST_COUNT, byte_message
from .wait import wait_request, wait_until

Bytes = NDArray[np.uint8]

_COUNTER_BYTES = 8


class MpiCollectives:
    """Takes packed bytes, so every buffer form works here too. `send` is None for in place.
    It owns `comm`.

    MPI's blocking calls cannot be timed out and do not match its nonblocking ones, so all ranks
    use the latter if any has a timeout.
    """

    def __init__(
        self, comm: MPI.Intracomm, timeout: float | None, nonblocking: bool, reason: str
    ) -> None:
        self.reason = reason
        self._comm = comm
        self._timeout = timeout
        self._nonblocking = nonblocking
        self._refusal: str | None = None

    def close(self, reason: str) -> None:
        self._refusal = f"the communicator is closed: this rank {reason}"
        if not MPI.Is_finalized():
            self._comm.free()

    def check_open(self) -> None:
        if MPI.Is_finalized():
            self.close("called MPI.Finalize")
        if self._refusal:
            raise Error(self._refusal)

    def barrier(self) -> None:
        self._call(self._comm.Barrier, self._comm.Ibarrier)

    def bcast(self, buffer: Bytes, root: int) -> None:
        with byte_message(buffer) as message:
            self._call(self._comm.Bcast, self._comm.Ibcast, message, root)

    def allgather(self, send: Bytes | None, recv: Bytes) -> None:
        with byte_message(recv[: len(recv) // self._comm.size]) as (_, *block):
            source = MPI.IN_PLACE if send is None else [send, *block]
            self._call(self._comm.Allgather, self._comm.Iallgather, source, [recv, *block])

    def allgatherv(
        self, send: Bytes | None, recv: Bytes, counts: list[int], offsets: list[int]
    ) -> None:
        blocks = [recv[at : at + count] for at, count in zip(offsets, counts, strict=True)]
        if send is not None:
            blocks[self._comm.rank][:] = send
        # Counts and displacements may not fit an int. Only the counts are the same on all ranks.
        if sum(counts) > LARGEST_COUNT:
            for root, block in enumerate(blocks):
                self.bcast(block, root)
            return
        if max(offsets) > LARGEST_COUNT:
            recv, offsets = np.concatenate(blocks), list(accumulate(counts[:-1], initial=0))
            self.allgatherv(None, recv, counts, offsets)
            for block, at in zip(blocks, offsets, strict=True):
                block[:] = recv[at : at + len(block)]
            return
        message = [recv, counts, offsets, MPI.BYTE]
        self._call(self._comm.Allgatherv, self._comm.Iallgatherv, MPI.IN_PLACE, message)

    def _call(
        self, blocking: Callable[..., None], start: Callable[..., MPI.Request], *arguments: Any
    ) -> None:
        if not self._nonblocking:
            blocking(*arguments)
            return
        what = f"{blocking.__name__} through MPI on rank {self._comm.rank} is waiting for its peers"
        try:
            wait_request(start(*arguments), what, self._timeout)
        except BaseException as error:
            self._refusal = f"the communicator failed earlier and can only be freed: {error!r}"
            raise


class MpiWindow:
    """A window on MPI's one-sided calls. Each rank exposes its counters, then its array.
    It owns `comm`."""

    def __init__(
        self, comm: MPI.Intracomm, nbytes: int, signals: int, timeout: float | None
    ) -> None:
        self._comm, self._timeout = comm, timeout
        self._rank, self._signals = comm.rank, signals
        self._data_offset = -(-comm.size * signals * _COUNTER_BYTES // 64) * 64
        memory = np.zeros(self._data_offset + nbytes, np.uint8)
        self.local = memory[self._data_offset :]
        self._window = MPI.Win.Create(memory, comm=comm)
        self._window.Lock_all(MPI.MODE_NOCHECK)
        _open_windows.add(self)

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

    def quiet(self) -> None:
        self._window.Flush_all()

    def wait_signal(self, peer: int, count: int, signal: int, timeout: float | None) -> None:
        value = np.zeros(1, np.uint64)

        def has_come() -> bool:
            counter = self._counter(peer, signal)
            self._window.Fetch_and_op(value.copy(), value, self._rank, counter, MPI.NO_OP)
            self._window.Flush(self._rank)
            return int(value[0]) >= count

        what = f"wait_signal for count {count} of signal {signal} is waiting for rank {peer}"
        wait_until(has_come, what, timeout)
        self._window.Sync()

    def close(self) -> None:
        what = f"closing a window on rank {self._rank} is waiting for the other ranks to close it"
        wait_request(self._comm.Ibarrier(), what, self._timeout)  # Free would wait without limit
        self._window.Unlock_all()
        self._window.Free()
        self._comm.Free()
        _open_windows.remove(self)

    def _counter(self, writer: int, signal: int) -> int:
        return (writer * self._signals + signal) * _COUNTER_BYTES


# Freeing is collective, so a window that is merely dropped must keep its memory.
_open_windows: set[MpiWindow] = set()
