"""Checks that ranks make the same calls, before MPI is given a blocking one.

The check is a sum of four words, and covers the nonblocking calls since the last. Those have none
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
from ..signatures import Fit, differ_in_type, fit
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
    allows_room: bool
    signature: int
    wanted: int  # of the blocks that a nonblocking call receives
    sources: list[int]  # of those
    targets: list[int]  # of those that it sends, if it has a root
    sends: list[int]  # bytes, for each rank of a v-form or a Scatter
    expects: list[int]


class Heard(NamedTuple):
    """Of each rank in a call."""

    signatures: Words
    sent: Words  # the bytes in its block to or from the root, if the call allows room
    expected: Words


class Agreement:
    def __init__(self, notices: Notices) -> None:
        self._notices, self._rank, self._size = notices, notices.rank, len(notices.processes)
        self._log: deque[Entry] = deque(maxlen=_LOG_ENTRIES)
        self._unchecked: deque[Entry] = deque(maxlen=_LOG_ENTRIES)
        self._digest = self._balance = 0
        self._signatures = self._room = 0  # likewise, for what ranks may differ in

    def note(self, entry: Entry) -> None:
        self._log.append(entry)
        self._unchecked.append(entry)
        self._digest = hash((self._digest, entry.digest, entry.blocks)) % (1 << _DIGEST_BITS)
        self._signatures = hash((self._signatures, entry.signature)) % (1 << _DIGEST_BITS)
        if entry.allows_room:
            self._room = (self._room + entry.balance) % (1 << 32)
        else:
            self._balance = (self._balance + entry.balance) % (1 << 32)

    def check(self, entry: Entry, add_up: Callable[[Words], None]) -> Heard | None:
        """Collective. `add_up` sums words over all ranks, in place. Returns None if all ranks'
        blocks are like ours."""
        self.note(entry)
        add_up(words := array("Q", [self._digest, self._balance, self._signatures, self._room]))
        digests, balances, signatures, rooms = words
        if digests != self._digest * self._size or balances % (1 << 32):
            raise self._compare_logs()
        is_alike = signatures == self._signatures * self._size and not rooms % (1 << 32)
        heard = None if is_alike else self._compare_blocks(add_up)
        self._unchecked.clear()
        self._signatures = self._room = 0
        return heard

    def _compare_blocks(self, add_up: Callable[[Words], None]) -> Heard:
        size = self._size
        table = array("Q", [word for entry in self._unchecked for word in self._tell(entry)])
        add_up(table)
        rows = (table[start : start + size] for start in range(0, len(table), size))
        for entry in self._unchecked:
            heard = Heard(next(rows), next(rows), next(rows))
            if text := self._misfit(entry, heard):
                raise MismatchError(text)
        return heard

    def _tell(self, entry: Entry) -> list[int]:
        """This rank's terms of a Heard."""
        rank, root = self._rank, entry.call["root"]
        signatures, sent, expected = ([0] * self._size for _ in Heard._fields)
        signatures[rank] = entry.signature
        if entry.allows_room and rank == root:
            sent, expected = list(entry.sends), list(entry.expects)
            sent[root] = expected[root] = 0
        elif entry.allows_room:
            sent[rank], expected[rank] = entry.sends[root], entry.expects[root]
        return signatures + sent + expected

    def _misfit(self, entry: Entry, heard: Heard) -> str | None:
        processes, call = self._notices.processes, entry.call
        for rank, (sent, expected) in enumerate(zip(heard.sent, heard.expected, strict=True)):
            if sent > expected:
                gathers = call["operation"] == Operation.GATHERV
                sender, receiver = (rank, call["root"]) if gathers else (call["root"], rank)
                return explain.count_mismatch(processes, call, sender, sent, receiver, expected)
        for peer in entry.sources:
            if fit(heard.signatures[peer], entry.wanted) != Fit.FITS:
                return explain.signature_mismatch(
                    processes, call, peer, heard.signatures[peer], self._rank, entry.wanted
                )
        for peer in entry.targets:
            if differ_in_type(entry.signature, heard.signatures[peer]):
                return explain.signature_mismatch(
                    processes, call, self._rank, entry.signature, peer, heard.signatures[peer]
                )
        return None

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
            entries = _entries_for(ours, logs) if ours.sends and not ours.allows_room else {}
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
