"""Flow control: slows a sender whose short messages lie unread at the peer.

Every so often a message goes as a synchronous send. UCX acknowledges that when the peer's program
receives it, and a tag keeps its order, so the receipt covers all that came before it on the tag.
This needs nothing from the peer but UCX. Long messages are not counted: they wait at the sender.

A peer may need a later message before it reads the earlier ones. So a sender that is held asks the
peer at intervals, and widens its window if the peer is waiting too and is not reading that tag.
"""

import asyncio
import logging
from collections.abc import Callable

RENDEZVOUS_BYTES = 8192
ASK_SECONDS = 0.25
WARN_SECONDS = 10.0
STEP_BYTES = 1 << 20

# What UCX holds for an unread message: a small descriptor, or else a whole segment.
_TINY_BYTES, _TINY_COST, _SEGMENT_COST = 48, 256, 8192
_RECEIPTS_PER_WINDOW = 64

_log = logging.getLogger("sdmacoll.ucx")


class Window:
    """`ask(tag)` puts the question to the peer, or returns False if that is not sdmacoll."""

    def __init__(self, limit: int, peer: str, ask: Callable[[int], bool]) -> None:
        self._limit = self._ceiling = limit
        self._peer, self._ask = peer, ask
        self._batch = limit // _RECEIPTS_PER_WINDOW
        self._uncovered: dict[int, int] = {}  # by tag: the cost that no receipt will cover yet
        self._spare = limit // 4  # for those, since a tag may never be used again
        self._covered: dict[int, int] = {}  # by tag: the cost whose receipts are due
        self._unread = 0  # their sum
        self._held: dict[int, asyncio.Event] = {}  # by tag, oldest first
        self._holders = 0
        self._timer: asyncio.TimerHandle | None = None
        self._quiet_seconds = 0.0  # held with no receipt
        self._asking = self._warned = False

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def charge(self, tag: int, nbytes: int) -> int:
        """Count a message. Returns 0, or the cost to `confirm` once it has been received."""
        if nbytes >= RENDEZVOUS_BYTES:
            return 0
        cost = _TINY_COST if nbytes <= _TINY_BYTES else _SEGMENT_COST
        before = self._uncovered.pop(tag, 0)
        if before + cost < self._batch and cost <= self._spare:
            self._uncovered[tag] = before + cost
            self._spare -= cost
            return 0
        self._spare += before
        cost = max(before + cost, _SEGMENT_COST)  # which keeps the number of receipts small
        self._covered[tag] = self._covered.get(tag, 0) + cost
        self._unread += cost
        return cost

    def confirm(self, tag: int, cost: int) -> None:
        self._unread -= cost
        self._quiet_seconds = 0.0
        if left := self._covered.pop(tag) - cost:
            self._covered[tag] = left
        elif tag in self._held:
            self._held.pop(tag).set()
        if self._unread <= self._ceiling:
            self.release()
        if self._unread <= self._limit // 2:
            self._ceiling = self._limit

    def is_full(self, tag: int) -> bool:
        """A tag that the peer keeps up with is not held by the backlog of another."""
        return self._unread > self._ceiling and tag in self._covered

    async def hold(self, tag: int) -> None:
        if not self._holders:
            self._tick_later()
        self._holders += 1
        try:
            await self._held.setdefault(tag, asyncio.Event()).wait()
        finally:
            self._holders -= 1
            if not self._holders and self._timer:
                self._timer.cancel()
                self._held.clear()

    def release(self) -> None:
        while self._held:
            self._held.popitem()[1].set()

    def answered(self, widen: bool) -> None:
        self._asking = False
        if widen and self._held:
            self._ceiling = self._unread + STEP_BYTES
            self._quiet_seconds = 0.0
            self.release()

    def _tick_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(ASK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._tick_later()
        self._quiet_seconds += ASK_SECONDS
        if self._held and not self._asking:
            self._asking = True
            if not self._ask(next(iter(self._held))):
                self.answered(self._quiet_seconds > ASK_SECONDS)  # it may be waiting
        if self._quiet_seconds >= WARN_SECONDS and not self._warned:
            self._warned = True
            _log.warning(
                "a send has waited %g s for %s to receive earlier messages, which take about %d "
                "bytes there. Receive them sooner, or raise the sender's max_unread from %d",
                *(WARN_SECONDS, self._peer, self._unread, self._limit),
            )
