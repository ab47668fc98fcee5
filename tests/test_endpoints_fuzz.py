"""A peer on loopback sends damaged frames. Each ends in the right value or in a clear error."""

import asyncio
import contextlib
import random
import socket
import struct
from collections import Counter

import numpy as np
import pytest
from support.endpoints import HOST, asynchronous, carries, connected, context, until

from sdmacoll.ucx import _addresses, _buffers, _connection
from sdmacoll.ucx._inbox import MULTI, STREAM_PIECE
from sdmacoll.ucx._regions import KEY, REPLY, REQUEST, VERBS, numbered
from sdmacoll.ucx._tags import GREETING, digest, fresh, reserved

LIMIT = 1000
EDGES = [0, 1, 3, 4, 7, 8, 63, 64, 65, LIMIT, LIMIT + 1, 2**31, 2**32, 2**63, 2**64 - 8, 2**64 - 1]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--fuzz")))


def words(*values):
    return struct.pack(f"{len(values)}Q", *values)


def damaged(rng, frame):
    """Cut short, made longer, with a bit flipped, or with a word at some edge."""
    place = rng.randrange(len(frame) or 1)
    word = place // 8 * 8
    flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in frame[place : place + 1])
    return rng.choice(
        [
            frame[:place],
            frame + rng.randbytes(rng.choice([1, 8, LIMIT])),
            frame[:place] + flipped + frame[place + 1 :],
            frame[:word] + words(rng.choice(EDGES)) + frame[word + 8 :],
        ]
    )


async def send_raw(end, frames, purpose=None, number=0):
    tag = end._connection.send_tag
    tag = numbered(tag, purpose, number) if purpose else tag
    await end._connection.send(list(map(memoryview, frames)), tag)


async def receive_raw(end, purpose, number=0):
    tag = numbered(end._connection.receive_tag, purpose, number)
    return (await end._inbox.allocated(tag)).tobytes()


def parts_of(kind, frames):
    """What a receive must return and how many frames it takes, or None if it must refuse."""
    header, *rest = frames
    if len(header) > LIMIT:
        return None
    if kind == "am":
        return [header], 1
    prefix = MULTI if kind == "multi" else b""
    if not header.startswith(prefix) or len(header) % 8 or (kind == "obj" and len(header) != 8):
        return None
    lengths = [length for (length,) in struct.iter_unpack("Q", header[len(prefix) :])]
    if sum(lengths) > LIMIT or lengths != list(map(len, rest[: len(lengths)])):
        return None
    return rest[: len(lengths)], 1 + len(lengths)


@asynchronous
async def test_headers(seed, monkeypatch):
    rng, outcomes, allocate = random.Random(seed), Counter(), _buffers.allocate

    def bounded(nbytes):
        assert nbytes <= LIMIT
        return allocate(nbytes)

    monkeypatch.setattr(_buffers, "allocate", bounded)
    async with connected(context(max_message_size=LIMIT)) as (peer, end):
        for _ in range(400):
            kind = rng.choice(["obj", "multi", "am"])
            count = rng.randrange(5) if kind == "multi" else 1
            parts = [rng.randbytes(rng.choice([0, 1, 8, 300])) for _ in range(count)]
            lengths = words(*map(len, parts))
            frames = {"obj": [lengths], "multi": [MULTI + lengths], "am": []}[kind] + parts
            for _ in range(rng.randrange(3)):
                victim = rng.choice([0, rng.randrange(len(frames))])
                frames[victim] = damaged(rng, frames[victim])
            frames.append(bytes(LIMIT + 1))  # no header can be waiting for this, or for more
            await send_raw(peer, frames, "am" if kind == "am" else None)
            receive = {"obj": end.recv_obj, "multi": end.recv_multi, "am": end.am_recv}[kind]
            expected, taken = parts_of(kind, frames) or (None, 0)
            if expected is None:
                with pytest.raises(ValueError, match="still queued"):
                    await receive()
            else:
                got = await receive()
                assert list(map(bytes, got if kind == "multi" else [got])) == expected
            outcomes[kind, expected is None] += 1
            tag = end._connection.receive_tag
            for frame in frames[taken:]:  # nothing else was consumed
                room = memoryview(bytearray(4 * LIMIT))
                length = await end._inbox.into(reserved(tag, "am") if kind == "am" else tag, room)
                assert room[:length] == frame
    assert len(outcomes) == 6


@asynchronous
async def test_stream_pieces(seed):
    rng = random.Random(seed)
    pieces = [rng.randbytes(rng.choice(EDGES[:11])) for _ in range(100)]
    async with connected() as (peer, end):
        await send_raw(peer, pieces, "stream")
        got = bytearray(sum(map(len, pieces)))
        await end.stream_recv(got)
        assert got == b"".join(pieces)
        too_long = send_raw(peer, [bytes(STREAM_PIECE + rng.choice(EDGES[1:11]))], "stream")
        _, error = await asyncio.gather(too_long, end.stream_recv(got), return_exceptions=True)
        assert isinstance(error, ConnectionAbortedError)
        assert "piece of the stream" in str(error)


@asynchronous
async def test_greetings(seed):
    rng, home, accepted = random.Random(seed), context(), []
    listener = home.create_listener(accepted.append, host=HOST)
    hasty = home.create_listener(accepted.append, host=HOST, connect_timeout=0.05)
    driver = home._driver
    for _ in range(12):
        tag = fresh()
        whole = GREETING.pack(tag, digest(tag))
        greeting = damaged(rng, whole)
        if greeting.startswith(whole):
            continue
        port = (listener if len(greeting) >= len(whole) else hasty).port
        stranger = _connection.Connection(driver, driver.worker.dial(HOST, port), "us")
        with contextlib.suppress(ConnectionError):
            await stranger.send([memoryview(greeting)], None)
        await stranger.wait_closed()
    assert not accepted
    client = await home.create_endpoint(HOST, listener.port)
    await until(lambda: accepted)
    assert await carries(client, accepted[0])
    for end in (client, accepted[0]):
        end.abort()


def after_request(memory, token, request, data):
    """The owner's memory and replies, or None if it must end the connection."""
    if len(request) != REQUEST.size:
        return None
    _, named, code, start, nbytes, value, expected = REQUEST.unpack(request)
    if code >= len(VERBS):
        return None
    if named != token or start + nbytes > len(memory):
        return memory, [REPLY.pack(False, 0)]
    verb, part, old = VERBS[code], memory[start : start + nbytes], 0
    if verb == "get":
        return memory, [REPLY.pack(True, 0), part]
    if verb != "put":
        if nbytes not in (4, 8):
            return None
        old = int.from_bytes(part, "little")
        new = {"add": old + value, "and": old & value, "or": old | value, "xor": old ^ value}
        new |= {"swap": value, "compare_swap": value if old == expected else old}
        data = (new[verb] % 256**nbytes).to_bytes(nbytes, "little")
    if len(data) != nbytes:
        return None
    return memory[:start] + data + memory[start + nbytes :], [REPLY.pack(True, old)]


@asynchronous
async def test_remote_memory_requests(seed):
    rng, home, served = random.Random(seed), context(), 0
    for _ in range(20):
        async with connected(home, remote_memory=True) as (peer, owner):
            guarded = bytearray(rng.randbytes(3 * 64))
            guards = guarded[:64], guarded[128:]
            region = owner.register(memoryview(guarded)[64:128])
            token = KEY.unpack(region.key)[1]
            while not owner.closed:
                nbytes, code = rng.choice([4, 8]), rng.choice([0, rng.randrange(len(VERBS))])
                request = words(
                    served, token, code, rng.randrange(64), nbytes, *rng.sample(EDGES, 2)
                )
                data = rng.randbytes(nbytes)
                if rng.randrange(3) == 0:
                    request = damaged(rng, request)
                elif rng.randrange(10) == 0:
                    data = damaged(rng, data)
                number = int.from_bytes(request[:8], "little")
                outcome = after_request(bytes(guarded[64:128]), token, request, data)
                if request[16:24] == words(VERBS.index("put")):
                    await send_raw(peer, [data], "data", number)
                with contextlib.suppress(ConnectionError):
                    await send_raw(peer, [request], "request")
                if outcome is None:
                    with pytest.raises(ConnectionAbortedError, match="remote-memory request"):
                        await owner.recv()
                else:
                    replies = [await receive_raw(peer, "reply", number) for _ in outcome[1]]
                    assert (guarded[64:128], replies) == outcome
                    served += 1
                assert (guarded[:64], guarded[128:]) == guards
    assert served > 20


@asynchronous
async def test_remote_memory_replies(seed):
    """A reply of the wrong length must not pass for a result."""
    rng, home = random.Random(seed), context()
    for _ in range(12):
        async with connected(home, remote_memory=True) as (peer, end):
            remote = end.remote(peer.register(np.zeros(8, np.int64)).key)
            replies = [REPLY.pack(True, 0), rng.randbytes(16)]
            victim = rng.randrange(2)
            length = len(replies[victim])
            while len(replies[victim]) == length:
                replies[victim] = damaged(rng, replies[victim])
            await send_raw(peer, replies, "reply")  # ahead of the true ones
            with pytest.raises(ConnectionAbortedError, match=f"reply had {len(replies[victim])} b"):
                await remote.get(np.empty(2, np.int64))


@asynchronous
async def test_keys(seed):
    rng, outcomes = random.Random(seed), Counter()
    async with connected(remote_memory=True) as (peer, end):
        region = peer.register(np.arange(8))
        for _ in range(300):
            name = f"{rng.choice('<>|')}{rng.choice('biufcVOU')}{rng.choice(EDGES)}"
            renamed = region.key[:-8] + struct.pack("8s", name.encode())
            try:
                remote = end.remote(rng.choice([damaged(rng, region.key), renamed]))
                await remote.get(np.empty(1, np.int64), rng.choice(EDGES))
                outcomes["done"] += 1
            except (ValueError, PermissionError) as error:
                outcomes[next(w for w in ("key", "within") if w in str(error))] += 1
        assert await carries(peer, end)
    assert outcomes["key"] > 0 < outcomes["within"]


def test_addresses(seed):
    """Only the parser: nothing is looked up, and nothing is dialled."""
    rng = random.Random(seed)
    bits = ["127.0.0.1", "::1", ".", ":", "%lo", "\0", " ", "[", "é", "\udc80", "a" * 64, "0x", "9"]
    for _ in range(300):
        host = "".join(rng.choices(bits, k=rng.randrange(4)))
        try:
            address = _addresses.resolve(host, socket.AI_NUMERICHOST)
        except socket.gaierror as error:
            address = str(error)
            assert f"cannot resolve {host!r}" in address
        else:
            assert "\0" not in host
