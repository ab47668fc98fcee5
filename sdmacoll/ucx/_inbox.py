"""Receives a connection's objects, groups and stream. A receive that fails consumes nothing."""

import struct
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from . import _buffers
from ._buffers import Bytes
from ._connection import Connection
from ._mailbox import Mailbox, Turn

T = TypeVar("T")

LENGTH = struct.Struct("Q")
MULTI = b"sdmamult"  # begins the message that lists the lengths of a group's buffers
STREAM_PIECE = 1 << 20
_TAGS_REMEMBERED = 1024


class Inbox(Mailbox):
    def __init__(self, connection: Connection, limit: int) -> None:
        super().__init__(connection, limit)
        self._connection = connection
        self._inflow = bytearray()

    def turn_for(self, tag: int, shared: bool = False) -> Turn:
        if not shared and len(self._connection.tags_in_use) < _TAGS_REMEMBERED:
            self._connection.tags_in_use.add(tag)
        return Turn(self._queues, tag)

    async def exactly(self, tag: int, view: memoryview, what: str) -> None:
        """For a message whose length the protocol fixes."""
        if (length := await self._receive(tag, view)) != len(view):
            raise self._connection.broken(f"{what} had {length} bytes, not {len(view)}")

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


def _unexpected(sender: str, length: int) -> ValueError:
    return ValueError(
        f"the next message, of {length} bytes, is not from {sender}. It is still queued: receive "
        "it with recv()"
    )
