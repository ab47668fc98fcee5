"""Probes for and receives single tagged messages. A receive that fails consumes nothing."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from .._ucx import abi
from . import _buffers
from ._buffers import Bytes
from ._driver import Driver, PendingRequest
from ._tags import Tag
from .exceptions import UCXExceedsLimitError, UCXMessageTruncatedError


class Source(Protocol):
    """A connection, or a whole worker."""

    driver: Driver
    peer: str

    def check_readable(self) -> None: ...
    def start(self, completion: tuple[int, int, int]) -> PendingRequest: ...
    async def wait(
        self, operation: PendingRequest, group: Sequence[PendingRequest] = ()
    ) -> None: ...
    def was_read(self, tag: int) -> None: ...
    def error(self, status: int = 0) -> ConnectionError: ...


class _Claim(NamedTuple):
    """A message that is on its way into memory of ours, so that dropping it leaks nothing."""

    source: Source
    operation: PendingRequest
    data: memoryview


class TagProbeResult:
    """True if a message `matched`. Only then does it have `sender_tag`, `length` and `handle`."""

    def __init__(self, tag: int, length: int | None, claim: _Claim | None = None) -> None:
        self.matched, self._claim = length is not None, claim
        if length is not None:
            self.sender_tag, self.length = Tag(tag), length
            self.handle = id(claim) if claim else None

    def __bool__(self) -> bool:
        return self.matched


async def redeem(buffer: Any, probed: TagProbeResult) -> int:
    """Receive the message that a probe has removed."""
    if not isinstance(probed, TagProbeResult):
        raise TypeError(f"probe_result must be what tag_probe returned, not {probed!r}")
    if (claim := probed._claim) is None:
        raise ValueError(
            "probe_result holds no message. Pass one that matched, from tag_probe(remove=True), "
            "and pass it only once"
        )
    view, device = _buffers.target(buffer)
    if probed.length > len(view):
        raise _too_long(probed.length, view, "pass the same probe_result and a larger buffer")
    claim.source.driver.attach()
    if claim.operation.request_id:
        probed._claim = None  # so that no other task waits for it too
        try:
            await claim.source.wait(claim.operation)
        finally:
            probed._claim = claim
    if claim.operation.status:
        raise claim.source.error(claim.operation.status)
    probed._claim = probed.handle = None
    view[: probed.length] = claim.data
    if device:
        device.upload(probed.length)
    return probed.length


class Turn:
    """Serves the receives on one tag in order. Unlike asyncio.Lock, it leaves nothing behind."""

    __slots__ = ("_queues", "_tag")

    def __init__(self, queues: dict[int, list[asyncio.Future[None]]], tag: int) -> None:
        self._queues, self._tag = queues, tag

    async def __aenter__(self) -> None:
        if self._tag not in self._queues:
            self._queues[self._tag] = []
            return
        called = asyncio.get_running_loop().create_future()
        self._queues[self._tag].append(called)
        try:
            await called
        except asyncio.CancelledError:
            if not called.cancelled():
                await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        queue = self._queues[self._tag]
        while queue:
            if not (called := queue.pop(0)).done():
                called.set_result(None)
                return
        del self._queues[self._tag]


class Mailbox:
    def __init__(self, source: Source, limit: int) -> None:
        self._source, self._limit = source, limit
        self._put_back: dict[int, deque[memoryview]] = {}
        self._queues: dict[int, list[asyncio.Future[None]]] = {}

    def turn_for(self, tag: int, shared: bool = False) -> Turn:
        """A `shared` tag may be another connection's too."""
        return Turn(self._queues, tag)

    def probe(self, tag: int, remove: bool) -> TagProbeResult:
        source, driver = self._source, self._source.driver
        driver.progress()
        if driver.closed or tag in self._queues:  # the next message is a waiting receive's
            return TagProbeResult(tag, None)
        queue = self._put_back.get(tag)
        length = len(queue[0]) if queue else driver.requests.probe(tag)
        if length is None or not remove:
            return TagProbeResult(tag, length)
        if queue:
            claim = _Claim(source, PendingRequest(0, 0, length), self._take_back(tag))
            return TagProbeResult(tag, length, claim)
        data = _buffers.allocate(self._allowed(length)).data
        operation = source.start(driver.requests.receive(data, tag))
        # The progress thread may have given a shared tag's message to another endpoint meanwhile.
        driver.withdraw(operation)
        if operation.status in (abi.CANCELED, abi.TOO_LONG):
            return TagProbeResult(tag, None)
        source.was_read(tag)
        length = length if operation.request_id else operation.length
        return TagProbeResult(tag, length, _Claim(source, operation, data[:length]))

    async def receive(self, tag: int, buffer: Any, shared: bool = True) -> Any:
        """The length of what came into `buffer`, or without one a new array."""
        async with self.turn_for(tag, shared):
            if buffer is None:
                return await self.allocated(tag)
            view, device = _buffers.target(buffer)
            nbytes = await self.into(tag, view)
        if device:
            device.upload(nbytes)
        return nbytes

    async def peek(self, tag: int) -> int:
        """The length of the next message."""
        return await self._receive(tag, None)

    async def into(self, tag: int, view: memoryview) -> int:
        length = await self._receive(tag, view)
        if length > len(view):
            raise _too_long(
                length, view, "receive it into a larger buffer, or call recv() without one"
            )
        return length

    async def allocated(self, tag: int) -> Bytes:
        length = await self.peek(tag)
        while True:  # with force_tag, another endpoint may take the message that was seen
            message = _buffers.allocate(self._allowed(length))
            length = await self._receive(tag, message.data)
            if length <= len(message):
                return message[:length]

    async def _receive(self, tag: int, view: memoryview | None) -> int:
        """The next message's length. It is consumed only if it fits."""
        source = self._source
        if source.driver.loop_is_overdue():
            await asyncio.sleep(0)
        source.check_readable()
        if queue := self._put_back.get(tag):
            length = len(queue[0])
            if view is not None and length <= len(view):
                view[:length] = self._take_back(tag)
            return length
        if source.driver.closed:
            raise source.error()
        operation = source.start(source.driver.requests.receive(view, tag))
        if operation.request_id:
            try:
                await source.wait(operation)
            except asyncio.CancelledError:
                if view is not None and not operation.status:
                    self._return(tag, memoryview(view[: operation.length].tobytes()))
                raise
        if not operation.status:
            source.was_read(tag)
        elif operation.status != abi.TOO_LONG:
            raise source.error(operation.status)
        return operation.length

    def _return(self, tag: int, message: memoryview) -> None:
        self._put_back.setdefault(tag, deque()).appendleft(message)

    def _take_back(self, tag: int) -> memoryview:
        message = self._put_back[tag].popleft()
        if not self._put_back[tag]:
            del self._put_back[tag]
        return message

    def _allowed(self, nbytes: int) -> int:
        if nbytes > self._limit:
            raise UCXExceedsLimitError(
                f"{self._source.peer} announces {nbytes} bytes, over the limit of "
                f"{self._limit}. Raise max_message_size or SDMACOLL_MAX_MESSAGE, or receive into a "
                "buffer of your own; the message is still queued"
            )
        return nbytes


def _too_long(length: int, view: memoryview, remedy: str) -> ValueError:
    return UCXMessageTruncatedError(
        f"the message has {length} bytes and the buffer only {len(view)}. The message is still "
        f"queued: {remedy}"
    )
