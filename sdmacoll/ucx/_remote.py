"""The user's side of a peer's registered memory."""

import asyncio
import itertools
import re
from collections.abc import Coroutine
from typing import Any

import numpy as np

from .._ucx.remote_operations import AtomicMethods, Extent, Word
from . import _buffers
from ._connection import Connection
from ._inbox import Inbox
from ._regions import KEY, REPLY, REQUEST, VERBS, numbered
from ._tags import reserved


class Requests:
    """Asks the owner, who answers in order."""

    def __init__(self, connection: Connection, inbox: Inbox) -> None:
        self.connection, self._inbox = connection, inbox
        self._numbers = itertools.count()

    async def ask(self, verb: str, fields: tuple[int, ...], data: memoryview | None = None) -> int:
        # In a task of its own, since an exchange that stops half way would hold up the owner.
        exchange = asyncio.create_task(self._exchange(verb, fields, data))
        try:
            return await asyncio.shield(exchange)
        except asyncio.CancelledError:
            await self.connection.see_out(exchange)
            if not exchange.cancelled():
                exchange.exception()  # the cancellation is what the caller hears of
            raise

    async def _exchange(self, verb: str, fields: tuple[int, ...], data: memoryview | None) -> int:
        connection, number = self.connection, next(self._numbers)
        request = REQUEST.pack(number, fields[0], VERBS.index(verb), *fields[1:])
        await connection.send([memoryview(request)], reserved(connection.send_tag, "request"))
        if verb == "put" and data is not None:
            try:
                await connection.send([data], numbered(connection.send_tag, "data", number))
            except ConnectionError:
                if connection.ending:  # otherwise the owner refused the data, as its reply says
                    raise
        tag = numbered(connection.receive_tag, "reply", number)
        reply = memoryview(bytearray(REPLY.size))
        await self._inbox.exactly(tag, reply, "a remote-memory reply")
        done, old = REPLY.unpack(reply)
        if not done:
            raise PermissionError(f"{connection.peer} has closed this region; ask it for a new key")
        if verb == "get" and data is not None:
            await self._inbox.exactly(tag, data, "a remote-memory reply")
        return int(old)


def _dtype_named(name: str) -> np.dtype[Any] | None:
    try:
        return np.dtype(name) if re.fullmatch(r"[<>|]?[biufcV]\d+", name) else None
    except TypeError:
        return None


class RemoteMemory(AtomicMethods[Coroutine[Any, Any, None], Coroutine[Any, Any, int]]):
    """Offsets count elements of `dtype`. An operation has taken effect when its await returns."""

    def __init__(self, requests: Requests, key: memoryview, endpoint: object) -> None:
        if len(key) != KEY.size:
            raise ValueError(f"a key has {KEY.size} bytes, not {len(key)}; send a region's `key`")
        owner, self._token, skew, nbytes, name = KEY.unpack(key)
        dtype = _dtype_named(name.rstrip(b"\0").decode("latin-1"))
        if owner != requests.connection.send_tag or dtype is None:
            raise ValueError(
                f"the key is not from {requests.connection.peer}; a key works only at the other "
                "end of the endpoint that registered the buffer"
            )
        self._requests, self._endpoint = requests, endpoint
        self._extent = Extent(skew, nbytes, dtype)

    async def put(self, buffer: Any, offset: int = 0) -> None:
        await self._transfer("put", _buffers.source(buffer), offset)

    async def get(self, buffer: Any, offset: int = 0) -> None:
        view, device = _buffers.target(buffer)
        await self._transfer("get", view, offset)
        if device:
            device.upload(len(view))

    write = put
    read = get

    async def _transfer(self, verb: str, data: memoryview, offset: int) -> None:
        start = self._extent.span(verb, offset, len(data))
        if data:
            await self._requests.ask(verb, (self._token, start, len(data), 0, 0), data)

    async def _atomic(self, method: str, offset: int, value: int, expected: int, word: Word) -> Any:
        atomic = self._extent.atomic(method, offset, value, expected, word)
        fields = self._token, atomic.start, atomic.width, atomic.value, atomic.expected
        return atomic.result(await self._requests.ask(atomic.update, fields))
