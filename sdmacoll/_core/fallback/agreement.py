"""Checks that ranks make the same calls, before MPI is given a blocking one.

The check is a sum of three words, and covers the nonblocking calls since the last. Those have none
of their own: MPI's Waitall would leave it unfinished, and peers would then wait for it.
"""

import time
from array import array
from collections import deque
from collections.abc import Callable
from itertools import permutations
from typing import NamedTuple, TypeAlias

from ..._base.errors import Error, MismatchError
from .. import explain
from ..planner import Operation
from .notices import Notices

Words: TypeAlias = "array[int]"

_LOG_ENTRIES = 64
_DIGEST_BITS = 40  # so that no sum overflows
_MOST_TOLD = 64  # ranks, of our calls; in a larger communicator, a few at doubling distances
_HEARING_SECONDS = 5.0


class Entry(NamedTuple):
    """One rank's part in a call."""

    call: explain.Fingerprint
    blocks: bool
    digest: int
    balance: int  # as in a header on the board
    layout: int  # of a Bcast's buffer
    rival_layout: int  # the same shape in the other order
    is_fortran: bool
    sends: list[int]  # bytes, for each rank of a v-form
    expects: list[int]


class Agreement:
    def __init__(self, notices: Notices) -> None:
        self._notices, self._rank, self._size = notices, notices.rank, len(notices.processes)
        self._log: deque[Entry] = deque(maxlen=_LOG_ENTRIES)
        self._broadcasts: deque[Entry] = deque(maxlen=_LOG_ENTRIES)  # since the last check
        self._digest = self._balance = 0
        self._has_fortran = False  # among those

    def note(self, entry: Entry) -> None:
        self._log.append(entry)
        self._digest = hash((self._digest, entry.digest, entry.blocks)) % (1 << _DIGEST_BITS)
        self._balance = (self._balance + entry.balance) % (1 << 32)
        if entry.call["operation"] == Operation.BCAST:
            self._broadcasts.append(entry)
            self._has_fortran |= entry.is_fortran

    def check(self, entry: Entry, add_up: Callable[[Words], None]) -> None:
        """Collective. `add_up` sums words over all ranks, in place."""
        self.note(entry)
        add_up(words := array("Q", [self._digest, self._balance, self._has_fortran]))
        digests, balances, fortran_ranks = words
        if digests != self._digest * self._size or balances % (1 << 32):
            raise self._compare_logs()
        if fortran_ranks:
            self._compare_layouts(add_up)
        self._broadcasts.clear()
        self._has_fortran = False

    def _compare_layouts(self, add_up: Callable[[Words], None]) -> None:
        entries, processes = self._broadcasts, self._notices.processes
        add_up(roots := array("Q", [it.layout * (it.call["root"] == self._rank) for it in entries]))
        for entry, roots_layout in zip(entries, roots, strict=True):
            if entry.layout and roots_layout == entry.rival_layout:
                root = entry.call["root"]
                ranks = (self._rank, root) if entry.is_fortran else (root, self._rank)
                raise MismatchError(explain.layout_mismatch(processes, entry.call, *ranks))

    def _compare_logs(self) -> Error:
        """All ranks have seen the same sums, so all do this."""
        peers = set(range(self._size))
        if self._size > _MOST_TOLD:
            steps = [1 << bit for bit in range((self._size - 1).bit_length())]
            peers = {(self._rank + sign * step) % self._size for step in steps for sign in (1, -1)}
        self._notices.send("log", list(self._log), peers)
        deadline = time.monotonic() + _HEARING_SECONDS
        while True:
            logs = {self._rank: list(self._log)} | self._notices.received("log")
            if text := self._other_call(logs) or self._other_count(logs):
                return MismatchError(text)
            if peers <= logs.keys() or time.monotonic() > deadline:
                return MismatchError(explain.unknown_mismatch(self._rank, self._log[-1].call))
            time.sleep(1e-3)

    def _other_call(self, logs: dict[int, list[Entry]]) -> str | None:
        processes, rank = self._notices.processes, self._rank
        for ours in logs[rank]:
            for peer, theirs in _entries_for(ours, logs).items():
                if theirs.digest != ours.digest:
                    return explain.mismatch(
                        processes, rank, ours.call, peer, theirs.call, ours.expects
                    )
                if theirs.blocks != ours.blocks:
                    ranks = (rank, peer) if ours.blocks else (peer, rank)
                    return explain.blocking_mismatch(processes, ours.call, *ranks)
        return None

    def _other_count(self, logs: dict[int, list[Entry]]) -> str | None:
        for ours in logs[self._rank]:
            entries = _entries_for(ours, logs) if ours.sends else {}
            for sender, receiver in permutations(entries, 2):
                sent, expected = entries[sender].sends[receiver], entries[receiver].expects[sender]
                if sent != expected:
                    return explain.count_mismatch(
                        self._notices.processes, ours.call, sender, sent, receiver, expected
                    )
        return None


def _entries_for(ours: Entry, logs: dict[int, list[Entry]]) -> dict[int, Entry]:
    """Each rank's for the same call, where its log goes back that far."""
    number = ours.call["sequence"]
    return {rank: it for rank, log in logs.items() for it in log if it.call["sequence"] == number}
