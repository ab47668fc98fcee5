"""The owner's side of remote memory.

The owner carries out each request itself. UCX's own operations would not do: they check no bounds,
go on writing after memory is unregistered, and have no atomics where peers may fail.
"""

import asyncio
import secrets
import struct
import sys
from contextlib import suppress
from typing import Any

import numpy as np

from .._ucx.remote_operations import UPDATES
from . import _buffers
from ._connection import Connection
from ._inbox import Inbox
from ._tags import reserved

KEY = struct.Struct("QQQQ8s")  # the owner's tag, token, address modulo 8, bytes, dtype
REQUEST = struct.Struct("7Q")  # number, token, verb, first byte, bytes, operand, expected
REPLY = struct.Struct("?Q")  # whether it was done, and the old value
VERBS = ("put", "get", *UPDATES)


def numbered(base: int, purpose: str, number: int) -> int:
    """The tag of one request's data or reply."""
    return reserved(base, purpose) ^ number


class Region:
    """A registered buffer. The peer can reach it until `close`, or until the connection ends."""

    def __init__(self, regions: "Regions", token: int, key: bytes, endpoint: object) -> None:
        self.key = key
        self._regions, self._token, self._endpoint = regions, token, endpoint

    async def close(self) -> None:
        """Once this returns, the peer cannot touch the buffer."""
        await self._regions.revoke(self._token)


class Regions:
    def __init__(self, connection: Connection, inbox: Inbox) -> None:
        self._connection, self._inbox = connection, inbox
        self._views: dict[int, memoryview] = {}
        self._serving: tuple[int, asyncio.Future[None]] | None = None
        self._start()

    def _start(self) -> None:
        self._connection.driver.on_attach.discard(self._start)
        self._connection.driver.spawn(self._serve())

    def register(self, buffer: Any, endpoint: object) -> Region:
        view = _buffers.take(buffer, writable=True)
        if not isinstance(view, memoryview):
            raise TypeError("only host memory can be registered; copy the array to the host")
        dtype: np.dtype[Any] = np.dtype(np.uint8)
        with suppress(TypeError, ValueError):
            dtype = np.asarray(memoryview(buffer)).dtype
        if isinstance(buffer, np.ndarray):
            dtype = buffer.dtype
        name = dtype.str if dtype.kind in "biufc" else f"V{dtype.itemsize}"
        token = secrets.randbits(64)
        self._views[token] = view
        skew = _buffers.address_of(view) % 8
        key = KEY.pack(self._connection.receive_tag, token, skew, len(view), name.encode())
        return Region(self, token, key, endpoint)

    async def revoke(self, token: int) -> None:
        self._views.pop(token, None)
        serving = self._serving
        if serving and serving[0] == token and await self._connection.see_out(serving[1]):
            raise asyncio.CancelledError

    async def _serve(self) -> None:
        tag = reserved(self._connection.receive_tag, "request")
        self._connection.tags_in_use.add(tag)
        request = memoryview(bytearray(REQUEST.size))
        try:
            while True:
                self._connection.standing_receives += 1
                try:
                    await self._inbox.exactly(tag, request, "a remote-memory request")
                finally:
                    self._connection.standing_receives -= 1
                fields = REQUEST.unpack(request)
                done = asyncio.get_running_loop().create_future()
                self._serving = fields[1], done
                try:
                    await self._answer(*fields)
                except asyncio.CancelledError:
                    self._connection.abort("was aborted, because its loop ended during a request")
                    raise
                finally:
                    self._serving = None
                    done.set_result(None)
        except asyncio.CancelledError:  # the loop is ending, and the next one takes over
            self._connection.driver.on_attach.add(self._start)
            raise
        except ConnectionError:
            pass
        self._views.clear()
        if not self._connection.ending:
            self._connection.abort("was aborted, because a remote-memory request failed")

    async def _answer(
        self, number: int, token: int, code: int, start: int, nbytes: int, value: int, expected: int
    ) -> None:
        connection, old = self._connection, 0
        if code >= len(VERBS):
            raise connection.broken(f"a remote-memory request had the unknown verb {code}")
        verb = VERBS[code]
        view = self._views.get(token)
        part = view[start : start + nbytes] if view and start + nbytes <= len(view) else None
        if verb == "put":
            tag = numbered(connection.receive_tag, "data", number)
            if part is None:
                await self._inbox.peek(tag)
                connection.driver.requests.discard(tag)
            else:
                await self._inbox.exactly(tag, part, "the data of a remote-memory request")
        elif verb != "get" and part is not None:
            if nbytes not in (4, 8):
                raise connection.broken(f"a remote-memory request named a word of {nbytes} bytes")
            # Nothing is awaited in here, which makes it atomic among all of this loop's peers.
            old = int.from_bytes(part, sys.byteorder)
            new = UPDATES[verb](old, value, expected) % (1 << 8 * nbytes)
            part[:] = new.to_bytes(nbytes, sys.byteorder)
        reply = [memoryview(REPLY.pack(part is not None, old))]
        if verb == "get" and part is not None:
            reply.append(part)
        await connection.send(reply, numbered(connection.send_tag, "reply", number))
