"""The user's end of a connection."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, overload

from .._base.settings import check_timeout
from . import _buffers
from ._buffers import Bytes
from ._connection import Connection
from ._inbox import LENGTH, MULTI, STREAM_PIECE, Inbox
from ._regions import Region, Regions
from ._remote import RemoteMemory, Requests
from ._tags import Tag, on_wire, reserved


class Endpoint:
    """Made by `create_endpoint`, or given to a listener's callback. Dropping it closes it."""

    def __init__(
        self, context: object, connection: Connection, limit: int, remote_memory: bool
    ) -> None:
        self._context = context  # which closes when nothing refers to it
        self._connection = connection
        self._inbox = Inbox(connection, limit)
        self._remote_memory = None
        if remote_memory:
            self._remote_memory = (
                Regions(connection, self._inbox),
                Requests(connection, self._inbox),
            )
        connection.tags_in_use |= {
            reserved(connection.receive_tag, use) for use in ("am", "stream")
        }
        weakref.finalize(self, connection.dropped).atexit = False

    @property
    def closed(self) -> bool:
        """Whether either side has ended the connection."""
        return self._connection.ending is not None

    async def send(self, buffer: Any, tag: Tag = None, force_tag: bool = False) -> None:
        """Send one message. The buffer may be reused once this returns."""
        wire = on_wire(self._connection.send_tag, tag, force_tag)
        await self._connection.send([_buffers.source(buffer)], wire)

    @overload
    async def recv(
        self, buffer: None = None, tag: Tag = None, force_tag: bool = False
    ) -> Bytes: ...
    @overload
    async def recv(self, buffer: object, tag: Tag = None, force_tag: bool = False) -> Any: ...
    async def recv(self, buffer: Any = None, tag: Tag = None, force_tag: bool = False) -> Any:
        """Receive into `buffer` and return the length, or without one return a new uint8 array."""
        wire = on_wire(self._connection.receive_tag, tag, force_tag)
        async with self._inbox.turn_for(wire, force_tag):
            if buffer is None:
                return await self._inbox.allocated(wire)
            view, device = _buffers.target(buffer)
            nbytes = await self._inbox.into(wire, view)
        if device:
            device.upload(nbytes)
        return nbytes

    async def send_obj(self, obj: Any, tag: Tag = None) -> None:
        """Send a buffer's length, and then its bytes. Nothing is pickled."""
        wire = on_wire(self._connection.send_tag, tag, False)
        data = _buffers.source(obj)
        await self._connection.send([memoryview(LENGTH.pack(len(data))), data], wire)

    async def recv_obj(self, tag: Tag = None, allocator: Callable[[int], Any] = bytearray) -> Any:
        """Receive what `send_obj` sent, into `allocator(nbytes)`."""
        wire = on_wire(self._connection.receive_tag, tag, False)
        async with self._inbox.turn_for(wire):
            return await self._inbox.announced(wire, allocator)

    async def send_multi(
        self, buffers: Sequence[Any], tag: Tag = None, force_tag: bool = False
    ) -> None:
        if not isinstance(buffers, list | tuple):
            raise TypeError(f"buffers must be a list or a tuple, not a {type(buffers).__name__}")
        wire = on_wire(self._connection.send_tag, tag, force_tag)
        parts = [_buffers.source(buffer) for buffer in buffers]
        header = MULTI + b"".join(LENGTH.pack(len(part)) for part in parts)
        await self._connection.send([memoryview(header), *parts], wire)

    async def recv_multi(self, tag: Tag = None, force_tag: bool = False) -> list[Bytes]:
        """Receive what `send_multi` sent, as new uint8 arrays."""
        wire = on_wire(self._connection.receive_tag, tag, force_tag)
        async with self._inbox.turn_for(wire, force_tag):
            return await self._inbox.group(wire)

    async def am_send(self, buffer: Any) -> None:
        """Send a message that has no tag, and that only `am_recv` receives."""
        wire = reserved(self._connection.send_tag, "am")
        await self._connection.send([_buffers.source(buffer)], wire)

    async def am_recv(self) -> Bytes:
        wire = reserved(self._connection.receive_tag, "am")
        async with self._inbox.turn_for(wire):
            return await self._inbox.allocated(wire)

    async def stream_send(self, buffer: Any) -> None:
        """Append to the connection's byte stream, which keeps no boundaries."""
        # Not on UCX's stream, which drops what is unread when the peer closes.
        data = _buffers.source(buffer)
        pieces = [data[start : start + STREAM_PIECE] for start in range(0, len(data), STREAM_PIECE)]
        await self._connection.send(pieces, reserved(self._connection.send_tag, "stream"))

    async def stream_recv(self, buffer: Any) -> None:
        """Fill `buffer` from the byte stream."""
        view, device = _buffers.target(buffer)
        wire = reserved(self._connection.receive_tag, "stream")
        async with self._inbox.turn_for(wire):
            await self._inbox.stream(wire, view)
        if device:
            device.upload(len(view))

    def register(self, buffer: Any) -> Region:
        """Let the peer read and write a host buffer, once it has been sent the region's `key`."""
        return self._asked()[0].register(buffer, self)

    def remote(self, key: Any) -> RemoteMemory:
        """The peer's region that `key` names."""
        return RemoteMemory(self._asked()[1], _buffers.source(key), self)

    def _asked(self) -> tuple[Regions, Requests]:
        if self._remote_memory is None:
            raise PermissionError(
                "remote memory is off. Pass remote_memory=True to both create_listener and "
                "create_endpoint, if the peer may be trusted with this process's memory"
            )
        if self.closed:
            raise self._connection.error()
        return self._remote_memory

    async def close(self, period: int = 10**10, max_attempts: int = 1) -> None:
        """Deliver what has been sent, and disconnect; abort after `period` ns for each attempt."""
        seconds = check_timeout(period * max_attempts / 1e9)
        self._connection.driver.attach()
        self._connection.close(seconds)
        await self._connection.wait_closed()

    def abort(self, period: int = 10**10, max_attempts: int = 1) -> None:
        """Disconnect now. It does not wait, so ucxx's arguments have no effect."""
        self._connection.driver.check_owner()
        self._connection.abort()
