"""Receives tagged messages, singly or as a group. A receive that fails consumes nothing."""

import asyncio
import struct
from collections import deque
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from .._ucx import abi
from . import _buffers
from ._buffers import Bytes
from ._connection import Connection

T = TypeVar("T")

LENGTH = struct.Struct("Q")
MULTI = b"sdmamult"  # begins the message that lists the lengths of a group's buffers
STREAM_PIECE = 1 << 20
_TAGS_REMEMBERED = 1024


class ShortBufferError(ValueError):
    """The message is longer than the buffer."""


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


class Inbox:
    def __init__(self, connection: Connection, limit: int) -> None:
        self._connection, self._limit = connection, limit
        self._put_back: dict[int, deque[memoryview]] = {}
        self._queues: dict[int, list[asyncio.Future[None]]] = {}
        self._inflow = bytearray()

    def turn_for(self, tag: int, shared: bool = False) -> Turn:
        """A `shared` tag may be another connection's too."""
        if not shared and len(self._connection.tags_in_use) < _TAGS_REMEMBERED:
            self._connection.tags_in_use.add(tag)
        return Turn(self._queues, tag)

    async def peek(self, tag: int) -> int:
        """The length of the next message."""
        return await self._receive(tag, None)

    async def into(self, tag: int, view: memoryview) -> int:
        length = await self._receive(tag, view)
        if length > len(view):
            raise ShortBufferError(
                f"the message has {length} bytes and the buffer only {len(view)}. The message is "
                "still queued: receive it into a larger buffer, or call recv() without one"
            )
        return length

    async def exactly(self, tag: int, view: memoryview, what: str) -> None:
        """For a message whose length the protocol fixes."""
        if (length := await self._receive(tag, view)) != len(view):
            raise self._connection.broken(f"{what} had {length} bytes, not {len(view)}")

    async def allocated(self, tag: int) -> Bytes:
        length = await self.peek(tag)
        while True:  # with force_tag, another endpoint may take the message that was seen
            message = _buffers.allocate(self._allowed(length))
            length = await self._receive(tag, message.data)
            if length <= len(message):
                return message[:length]

    async def announced(self, tag: int, allocator: Callable[[int], T]) -> T:
        if (length := await self.peek(tag)) != LENGTH.size:
            raise _unexpected("send_obj", length)
        header = await self.allocated(tag)
        try:
            nbytes = self._allowed(LENGTH.unpack(header.data)[0])
            await self._expect(tag, nbytes, "send_obj")
            result = allocator(nbytes)
            view, device = _buffers.target(result)
            await self.into(tag, view)
        except BaseException:
            self._return(tag, header.data)
            raise
        if device:
            device.upload(nbytes)
        return result

    async def group(self, tag: int) -> list[Bytes]:
        taken = [await self.allocated(tag)]
        try:
            header = taken[0]
            if header[: len(MULTI)].tobytes() != MULTI or len(header) % LENGTH.size:
                raise _unexpected("send_multi", len(header))
            lengths = header[len(MULTI) :].view(np.uint64)
            self._allowed(int(lengths.sum(dtype=float)))  # as floats, which cannot wrap round
            for nbytes in map(int, lengths):
                await self._expect(tag, nbytes, "send_multi")
                taken.append(await self.allocated(tag))
        except BaseException:
            for message in reversed(taken):
                self._return(tag, message.data)
            raise
        return taken[1:]

    async def stream(self, tag: int, view: memoryview) -> None:
        while len(self._inflow) < len(view):
            if (length := await self.peek(tag)) > STREAM_PIECE:
                raise self._connection.broken(
                    f"a piece of the stream had {length} bytes, over {STREAM_PIECE}"
                )
            piece = _buffers.allocate(length).data
            await self.into(tag, piece)
            self._inflow += piece
        view[:] = memoryview(self._inflow)[: len(view)]
        del self._inflow[: len(view)]

    async def _expect(self, tag: int, nbytes: int, sender: str) -> None:
        if (length := await self.peek(tag)) != nbytes:
            raise ValueError(
                f"{nbytes} bytes were announced and {length} came, so they are not from {sender}. "
                "The messages are still queued: receive them with recv()"
            )

    async def _receive(self, tag: int, view: memoryview | None) -> int:
        """The next message's length. It is consumed only if it fits."""
        connection = self._connection
        if connection.driver.loop_is_overdue():
            await asyncio.sleep(0)
        connection.check_readable()
        if queue := self._put_back.get(tag):
            length = len(queue[0])
            if view is not None and length <= len(view):
                view[:length] = queue.popleft()
                if not queue:
                    del self._put_back[tag]
            return length
        if connection.driver.closed:
            raise connection.error()
        operation = connection.start(connection.driver.requests.receive(view, tag))
        if operation.request_id:
            try:
                await connection.wait(operation)
            except asyncio.CancelledError:
                if view is not None and not operation.status:
                    self._return(tag, memoryview(view[: operation.length].tobytes()))
                raise
        if operation.status and operation.status != abi.TOO_LONG:
            raise connection.error(operation.status)
        return operation.length

    def _return(self, tag: int, message: memoryview) -> None:
        self._put_back.setdefault(tag, deque()).appendleft(message)

    def _allowed(self, nbytes: int) -> int:
        if nbytes > self._limit:
            raise ValueError(
                f"{self._connection.peer} announces {nbytes} bytes, over the limit of "
                f"{self._limit}. Raise max_message_size or SDMACOLL_MAX_MESSAGE, or receive into a "
                "buffer of your own; the message is still queued"
            )
        return nbytes


def _unexpected(sender: str, length: int) -> ValueError:
    return ValueError(
        f"the next message, of {length} bytes, is not from {sender}. It is still queued: receive "
        "it with recv()"
    )
