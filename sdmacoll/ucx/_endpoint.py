"""The user's end of a connection."""

import itertools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from .._base.settings import check_timeout
from . import _buffers
from ._buffers import Bytes
from ._close_callback import CloseCallback
from ._connection import Connection
from ._inbox import LENGTH, MULTI, STREAM_PIECE, Inbox
from ._mailbox import TagProbeResult, redeem
from ._regions import Region, Regions
from ._remote import RemoteMemory, Requests
from ._tags import UserTag, private, reserved, shared
from .exceptions import StateError

_uids = itertools.count(1)


class Endpoint:
    """Made by `create_endpoint`, or given to a listener's callback. Dropping it closes it."""

    def __init__(
        self, context: object, connection: Connection, limit: int, remote_memory: bool
    ) -> None:
        self._ctx = context  # which closes when nothing refers to it
        self._connection, self._uid = connection, next(_uids)
        self._tags: dict[str, int] = {}  # those of the greeting, if there was one
        if connection.greeted:
            self._tags = {"msg_send": connection.send_tag, "msg_recv": connection.receive_tag}
        self._received = 0
        self._close_after: int | None = None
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

    @property
    def alive(self) -> bool:
        return not self.closed

    @property
    def uid(self) -> int:
        """A number that no other endpoint of this process has had, or will have."""
        return self._uid

    @property
    def ucp_endpoint(self) -> int:
        """UCX's ucp_ep_h, which is valid until the connection ends."""
        return self._connection.pointer

    @property
    def ucp_worker(self) -> int:
        return self._connection.driver.worker.pointer()

    def _base(self, direction: str) -> int:
        if self._tags:
            return self._tags[direction]
        if self.closed:
            raise self._connection.error()
        raise ValueError(
            "an endpoint made from a worker's address has no tags of its own. Use send, recv or "
            "their _multi forms with an integer tag and force_tag=True, or connect to a listener"
        )

    def _wire(self, direction: str, tag: UserTag, force: bool) -> int:
        return shared(tag) if force and tag is not None else private(self._base(direction), tag)

    def _count(self, messages: int = 1) -> None:
        self._received += messages
        if self._close_after is not None and self._received >= self._close_after:
            self._connection.close()

    async def send(self, buffer: Any, tag: UserTag = None, force_tag: bool = False) -> None:
        """Send one message. The buffer may be reused once this returns."""
        wire = self._wire("msg_send", tag, force_tag)
        await self._connection.send([_buffers.source(buffer)], wire, paced=True)

    @overload
    async def recv(
        self, buffer: None = None, tag: UserTag = None, force_tag: bool = False
    ) -> Bytes: ...
    @overload
    async def recv(self, buffer: object, tag: UserTag = None, force_tag: bool = False) -> Any: ...
    async def recv(self, buffer: Any = None, tag: UserTag = None, force_tag: bool = False) -> Any:
        """Receive into `buffer` and return the length, or without one return a new uint8 array."""
        wire = self._wire("msg_recv", tag, force_tag)
        result = await self._inbox.receive(wire, buffer, force_tag)
        self._count()
        return result

    def tag_probe(
        self, tag: UserTag = None, force_tag: bool = False, remove: bool = False
    ) -> TagProbeResult:
        """Look for a message without waiting. One that is removed is for `recv_with_handle`."""
        wire = self._wire("msg_recv", tag, force_tag)
        if self.closed and not self._connection.lost:
            raise self._connection.error()
        return self._inbox.probe(wire, remove)

    async def recv_with_handle(self, buffer: Any, probe_result: TagProbeResult) -> int:
        """Receive the message that `tag_probe` has removed, and return its length."""
        nbytes = await redeem(buffer, probe_result)
        self._count()
        return nbytes

    async def send_obj(self, obj: Any, tag: UserTag = None) -> None:
        """Send a buffer's length, and then its bytes. Nothing is pickled."""
        wire = self._wire("msg_send", tag, False)
        data = _buffers.source(obj)
        await self._connection.send([memoryview(LENGTH.pack(len(data))), data], wire, paced=True)

    async def recv_obj(
        self, tag: UserTag = None, allocator: Callable[[int], Any] = bytearray
    ) -> Any:
        """Receive what `send_obj` sent, into `allocator(nbytes)`."""
        wire = self._wire("msg_recv", tag, False)
        async with self._inbox.turn_for(wire):
            result = await self._inbox.announced(wire, allocator)
        self._count(2)
        return result

    async def send_multi(
        self, buffers: Sequence[Any], tag: UserTag = None, force_tag: bool = False
    ) -> None:
        if not isinstance(buffers, list | tuple):
            raise TypeError(f"buffers must be a list or a tuple, not a {type(buffers).__name__}")
        wire = self._wire("msg_send", tag, force_tag)
        parts = [_buffers.source(buffer) for buffer in buffers]
        header = MULTI + b"".join(LENGTH.pack(len(part)) for part in parts)
        await self._connection.send([memoryview(header), *parts], wire, paced=True)

    async def recv_multi(self, tag: UserTag = None, force_tag: bool = False) -> list[Bytes]:
        """Receive what `send_multi` sent, as new uint8 arrays."""
        wire = self._wire("msg_recv", tag, force_tag)
        async with self._inbox.turn_for(wire, force_tag):
            buffers = await self._inbox.group(wire)
        self._count()
        return buffers

    async def am_send(self, buffer: Any) -> None:
        """Send a message that has no tag, and that only `am_recv` receives."""
        wire = reserved(self._base("msg_send"), "am")
        await self._connection.send([_buffers.source(buffer)], wire, paced=True)

    async def am_recv(self) -> Bytes:
        wire = reserved(self._base("msg_recv"), "am")
        async with self._inbox.turn_for(wire):
            message = await self._inbox.allocated(wire)
        self._count()
        return message

    async def stream_send(self, buffer: Any) -> None:
        """Append to the connection's byte stream, which keeps no boundaries."""
        # Not on UCX's stream, which drops what is unread when the peer closes.
        data = _buffers.source(buffer)
        pieces = [data[start : start + STREAM_PIECE] for start in range(0, len(data), STREAM_PIECE)]
        await self._connection.send(pieces, reserved(self._base("msg_send"), "stream"), paced=True)

    async def stream_recv(self, buffer: Any) -> None:
        """Fill `buffer` from the byte stream."""
        view, device = _buffers.target(buffer)
        wire = reserved(self._base("msg_recv"), "stream")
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

    def set_close_callback(
        self,
        callback_func: Callable[..., object],
        cb_args: Sequence[Any] | None = None,
        cb_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Call it once when the connection has ended, for any reason. It replaces any other."""
        connection = self._connection
        callback = CloseCallback(connection, callback_func, cb_args, cb_kwargs)
        connection.driver.check_owner()
        if connection.is_gone:
            callback()
        else:
            connection.on_gone = callback

    def close_after_n_recv(self, n: int, count_from_ep_creation: bool = False) -> None:
        """Close once `n` more messages have been received, or `n` in all. An object is two."""
        try:
            total = operator.index(n) + (0 if count_from_ep_creation else self._received)
        except TypeError:
            raise TypeError(f"n must be a number of messages, not {n!r}") from None
        if self._close_after is not None:
            raise StateError(
                f"this endpoint closes after {self._close_after} messages already, and that cannot "
                "be changed; call close() to end it sooner"
            )
        if total < self._received:
            raise StateError(
                f"n={n} means closing after {total} messages, but {self._received} have been "
                "received; give a larger n, or call close()"
            )
        self._connection.driver.enter()
        self._close_after = total
        self._count(0)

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
