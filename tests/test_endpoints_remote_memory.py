import asyncio
import dataclasses

import numpy as np
import pytest
from support.endpoints import HOST, LARGE, asynchronous, carries, connected, context, data, until

from sdmacoll.ucx import _connection, _regions, _tags

UFUNCS = {"add": np.add, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@asynchronous
async def test_put_and_get_in_both_directions_at_once():
    async def use(user, owner, turn):
        whole = np.zeros(LARGE + 4, np.int32)
        await owner.send(owner.register(whole[1:-1]).key, tag="key")
        remote = user.remote(await user.recv(tag="key"))
        assert (remote.nbytes, remote.dtype) == (4 * (LARGE + 2), np.int32)
        for count in (0, 1, 3000, LARGE):
            values = np.arange(count, dtype=np.int32) + count + turn
            await remote.write(values, offset=2)
            assert np.array_equal(whole[3 : 3 + count], values)
            await remote.read(back := np.zeros_like(values), offset=2)
            assert np.array_equal(back, values)
        assert not whole[[0, 1, 2, -1]].any()

    async with connected(remote_memory=True) as (near, far):
        await asyncio.gather(use(near, far, 1), use(far, near, 2))


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
@asynchronous
async def test_atomics_agree_with_numpy(dtype):
    operands = iter(data(800).view(dtype))
    words = data(24).view(dtype)
    model = words.copy()
    async with connected(remote_memory=True) as (near, far):
        remote = near.remote(far.register(words).key)
        for name, ufunc in [*UFUNCS.items()] * 3:
            for form, old in (("atomic_fetch_", model[1].item()), ("atomic_", None)):
                value = next(operands)
                assert await getattr(remote, form + name)(1, value) == old
                ufunc(model[1:2], value, out=model[1:2])
                assert np.array_equal(words, model)
        assert await remote.atomic_swap(1, 5) == model[1]
        assert await remote.atomic_compare_swap(1, 4, 9) == 5
        assert await remote.atomic_compare_swap(1, 5, 8) == 5
        model[1] = 8
        assert np.array_equal(words, model)


@asynchronous
async def test_concurrent_clients_draw_every_number_once():
    home, counter = context("thread"), bytearray(8)
    async with (
        connected(home, remote_memory=True) as one,
        connected(home, remote_memory=True) as two,
    ):
        remotes = [near.remote(far.register(counter).key) for near, far in (one, two)]
        draws = [remote.atomic_fetch_add(0, 1, dtype="int64") for remote in remotes * 200]
        assert sorted(await asyncio.gather(*draws)) == list(range(400))


@asynchronous
async def test_it_is_off_unless_asked_for_and_keys_stay_with_their_connection():
    home = context()
    async with (
        connected(home) as plain,
        connected(home, remote_memory=True) as (near, far),
        connected(home, remote_memory=True) as others,
    ):
        key = far.register(bytearray(8)).key
        for call in (lambda: plain[0].register(bytearray(8)), lambda: plain[1].remote(key)):
            with pytest.raises(PermissionError, match="remote_memory=True"):
                call()
        with pytest.raises(ValueError, match="the key is not from"):
            others[0].remote(key)
        with pytest.raises(ValueError, match="not 3"):
            near.remote(key[:3])


@asynchronous
async def test_bad_operations_change_nothing():
    memory = np.zeros(LARGE // 8, np.int64)
    async with connected(remote_memory=True) as (near, far):
        region = far.register(memory.view(np.uint8)[:64])
        remote = near.remote(region.key)
        for kind, words, work in [
            (IndexError, "65 bytes at offset 0", remote.put(data(65))),
            (IndexError, "offset -1", remote.get(bytearray(1), -1)),
            (IndexError, "offset 64", remote.atomic_add(64, 1, dtype="int32")),
            (TypeError, "not uint8", remote.atomic_add(0, 1)),
            (TypeError, "not 1.5", remote.atomic_add(0, 1.5, dtype="int64")),
            (ValueError, "aligned", remote.atomic_add(4, 1, dtype="int64")),
            (OverflowError, "32 bits", remote.atomic_add(0, 2**32, dtype="int32")),
        ]:
            with pytest.raises(kind, match=words):
                await work
        remote._extent = dataclasses.replace(remote._extent, nbytes=LARGE)
        with pytest.raises(PermissionError):  # the owner checks too
            await remote.put(data(LARGE))
        await region.close()
        for work in (
            remote.put(b"x"),
            remote.get(bytearray(1)),
            remote.atomic_or(0, 1, dtype="i4"),
        ):
            with pytest.raises(PermissionError, match="closed this region"):
                await work
        assert not memory.any()
        assert await carries(near, far)


@asynchronous
async def test_a_cancelled_get_leaves_its_buffer_alone_afterwards():
    async with connected(remote_memory=True) as (near, far):
        remote = near.remote(far.register(data(LARGE)).key)
        for turn in range(1, 8):
            getting = asyncio.create_task(remote.get(buffer := np.zeros(LARGE, np.uint8)))
            for _ in range(turn):
                await asyncio.sleep(0)
            getting.cancel()
            await asyncio.wait([getting])
            buffer[:] = 0
            await remote.get(again := np.zeros(LARGE, np.uint8))
            assert np.array_equal(again, data(LARGE))
            assert not buffer.any()


def test_a_region_outlasts_its_loop():
    counter, remotes = np.zeros(1, np.int64), []

    @asynchronous
    async def draw(expected):
        if not remotes:
            home, accepted = context(), asyncio.Queue()
            listener = home.create_listener(accepted.put, host=HOST, remote_memory=True)
            near = await home.create_endpoint(HOST, listener.port, remote_memory=True)
            region = (await accepted.get()).register(counter)
            remotes.extend([near.remote(region.key), region])
        assert await remotes[0].atomic_fetch_add(0, 1) == expected

    draw(0)
    draw(1)


@asynchronous
async def test_closing_a_region_ends_a_stalled_put_and_can_be_cancelled(monkeypatch):
    monkeypatch.setattr(_connection, "GRACE_SECONDS", 0.01)
    async with connected(remote_memory=True) as (near, far):
        region = far.register(bytearray(8))
        request = _regions.REQUEST.pack(0, region._token, _regions.VERBS.index("put"), 0, 8, 0, 0)
        await near.send(request, _tags.reserved(near._connection.send_tag, "request"), True)
        await until(lambda: region._regions._serving)
        closing = asyncio.create_task(region.close())
        await asyncio.sleep(0)
        closing.cancel()
        await asyncio.wait([closing])
        assert closing.cancelled()
        assert far.closed
