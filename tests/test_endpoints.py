"""What listeners and endpoints do when all goes well."""

import array
import asyncio
import gc
import ipaddress
import socket
import time

import ml_dtypes
import numpy as np
import pytest
from support.endpoints import (
    HOST,
    LARGE,
    MODES,
    asynchronous,
    carries,
    connected,
    context,
    data,
    default_context,
    until,
)

from sdmacoll import ucx

SIZES = [0, 1, 8, 8191, 8192, 8193, LARGE]


@pytest.mark.parametrize("mode", [*MODES, "thread-polling"])
@asynchronous
async def test_every_kind_of_message_arrives(mode):
    async with connected(context(mode)) as (near, far):
        for turn, nbytes in enumerate(SIZES):
            sent, room = data(nbytes, turn), np.full(nbytes + 9, 7, np.uint8)
            assert (await asyncio.gather(near.send(sent), far.recv(room)))[1] == nbytes
            assert room.tobytes() == sent.tobytes() + b"\7" * 9
            for send, receive in [
                (far.send, near.recv),
                (near.send_obj, far.recv_obj),
                (far.am_send, near.am_recv),
            ]:
                sent = sent + 1
                assert bytes((await asyncio.gather(send(sent), receive()))[1]) == sent.tobytes()
        for parts in ([], [data(nbytes) for nbytes in SIZES]):
            _, received = await asyncio.gather(near.send_multi(parts), far.recv_multi())
            assert list(map(bytes, received)) == list(map(bytes, parts))


@asynchronous
async def test_the_stream_keeps_no_boundaries():
    async with connected() as (near, far):
        sent, received = data(3 << 20), np.zeros(3 << 20, np.uint8)
        await asyncio.gather(
            *map(far.stream_recv, np.split(received, [0, 5, 100_000])),
            *map(near.stream_send, np.split(sent, [3, 3, 20_000, 250_001])),
        )
        assert np.array_equal(sent, received)


@asynchronous
async def test_tags_and_connections_are_kept_apart():
    home, tags = context(), [None, 0, 1, -5, "1", b"1", np.int64(2)]
    async with connected(home) as first, connected(home) as second:
        for turn, (near, _) in enumerate([first, second]):
            await near.am_send(data(50, turn))
            for index, tag in enumerate(tags):
                await near.send(data(index + 1, turn), tag)
            await near.send(data(60, turn), 2**63 + turn, force_tag=True)
        for turn, (_, far) in [(1, second), (0, first)]:
            assert np.array_equal(await far.recv(tag=2**63 + turn, force_tag=True), data(60, turn))
            for index, tag in reversed(list(enumerate(tags))):
                assert np.array_equal(await far.recv(tag=tag), data(index + 1, turn))
            assert np.array_equal(await far.am_recv(), data(50, turn))


@asynchronous
async def test_concurrent_objects_stay_whole_and_in_order():
    sent = [data(SIZES[turn % len(SIZES)], turn).tobytes() for turn in range(40)]
    async with connected() as (near, far):
        results = await asyncio.gather(*(far.recv_obj() for _ in sent), *map(near.send_obj, sent))
        assert results[:40] == sent


class OnlyDlpack:
    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


@asynchronous
async def test_buffers_of_any_type():
    grid = np.arange(12).reshape(3, 4)
    async with connected() as (near, far):
        for sent in [grid, grid.astype(ml_dtypes.bfloat16), grid.astype("M8[s]"), np.array(2.5)]:
            received = np.zeros_like(sent)
            await near.send(sent)
            await far.recv(received)
            assert np.array_equal(sent, received)
        await near.send(array.array("q", range(12)))
        await far.recv(OnlyDlpack(received := np.zeros_like(grid)))
        assert np.array_equal(grid, received)


@pytest.mark.parametrize("mode", MODES)
@asynchronous
async def test_close_delivers_what_was_sent(mode):
    async with connected(context(mode)) as (near, far):
        for turn in range(300):
            await near.send(data(100, turn), tag=1)
        await near.stream_send(b"last")
        results = await asyncio.gather(near.send(data(LARGE)), near.close(), far.recv())
        assert np.array_equal(results[2], data(LARGE))
        await until(lambda: far.closed)
        for turn in range(300):
            assert np.array_equal(await far.recv(tag=1), data(100, turn))
        await far.stream_recv(last := bytearray(4))
        assert last == b"last"
        with pytest.raises(ConnectionResetError, match="by the peer"):
            await far.recv()


@pytest.mark.parametrize("mode", ["thread", "blocking"])
@asynchronous
async def test_a_client_that_sends_and_leaves_at_once_is_heard(mode):
    heard, home = [], context(mode)

    async def hear(endpoint):
        heard.append(bytes(await endpoint.recv()))

    async def call(home, port, turn):
        endpoint = await home.create_endpoint(HOST, port, connect_timeout=30)
        await endpoint.send(data(20, turn))
        await endpoint.close()

    listener = context(mode).create_listener(hear, host=HOST, connect_timeout=30)
    await asyncio.gather(*(call(home, listener.port, turn) for turn in range(40)))
    await asyncio.wait_for(until(lambda: len(heard) == 40), 10)
    assert sorted(heard) == sorted(bytes(data(20, turn)) for turn in range(40))


@asynchronous
async def test_a_busy_connection_lets_other_tasks_run():
    async with connected() as (near, far):
        other = asyncio.create_task(asyncio.sleep(0))
        for turn in range(200):
            await near.send(data(8, turn))
            assert np.array_equal(await far.recv(), data(8, turn))
        assert other.done()
        other = asyncio.create_task(asyncio.sleep(0))
        for _ in range(130):  # few enough that none waits for room
            await near.send(b"x")
        assert other.done()


@asynchronous
async def test_what_is_dropped_closes():
    async def hello(endpoint):
        await endpoint.send(b"hello")

    home = context()
    listener = home.create_listener(hello, host=HOST)
    port = listener.port
    endpoint = await home.create_endpoint("localhost", port)
    await until(lambda: endpoint.closed)
    assert bytes(await endpoint.recv()) == b"hello"
    del listener
    await asyncio.sleep(0)
    with pytest.raises(ConnectionRefusedError):
        await home.create_endpoint(HOST, port)
    driver = home._driver
    home = endpoint = None
    await until(lambda: gc.collect() >= 0 and driver.closed)


@pytest.mark.parametrize("mode", ["thread", "blocking"])
@asynchronous
async def test_an_idle_connection_is_not_polled(mode):
    home = context(mode)
    async with connected(home) as (near, far):
        waiting = asyncio.create_task(far.recv())
        driver, polls = home._driver, None
        while polls != driver._polls:
            polls = driver._polls
            await asyncio.sleep(0.05)
        assert not driver._polling
        await until(lambda: driver._thread_serves or mode != "thread")
        await near.send(b"awake")
        assert bytes(await waiting) == b"awake"


@asynchronous
async def test_the_thread_moves_data_while_the_loop_is_blocked():
    async with connected(context("thread")) as (near, far):
        sent, received = data(LARGE), np.zeros(LARGE, np.uint8)
        receiving = asyncio.create_task(far.recv(received))
        await asyncio.sleep(0)
        sending = near.send(sent)
        suspended = sending.send(None)  # started by hand, so that the loop gets no turn
        for _ in range(2000):
            if np.array_equal(sent, received):
                break
            time.sleep(0.005)
        assert np.array_equal(sent, received)
        await asyncio.wait([receiving, suspended])
        with pytest.raises(StopIteration):
            sending.send(None)


@default_context()
def test_a_variable_for_an_option_that_ucx_lacks_is_named(monkeypatch):
    monkeypatch.setenv("SDMACOLL_UCX_NONE_SUCH", "1")
    with pytest.raises(ValueError, match="SDMACOLL_UCX_NONE_SUCH=1"):
        ucx.init()


@default_context()
def test_the_default_context_serves_one_loop_after_another(monkeypatch):
    monkeypatch.setenv("SDMACOLL_UCX_MAX_RNDV_RAILS", "1")
    assert ucx.get_config()["MAX_RNDV_RAILS"] == "1"
    ucx.init({"MAX_RNDV_RAILS": 3, "MAX_EAGER_RAILS": 2}, env_takes_precedence=True)
    assert (ucx.get_config()["MAX_RNDV_RAILS"], ucx.get_config()["MAX_EAGER_RAILS"]) == ("1", "2")
    assert ucx.get_ucx_version() >= (1, 13, 0)
    with pytest.raises(RuntimeError, match="reset"):
        ucx.init()
    accepted = []
    listener = ucx.create_listener(accepted.append, host=HOST)  # before there is any loop

    @asynchronous
    async def visit():
        endpoint = await ucx.create_endpoint(HOST, listener.port)
        await until(lambda: accepted)
        assert await carries(endpoint, accepted.pop())

    visit()
    visit()
    with pytest.raises(RuntimeError, match=f"listener on port {listener.port}"):
        ucx.reset()
    listener.close()
    assert listener.closed


@asynchronous
async def test_host_restricts_the_interface():
    home = context()
    listener = home.create_listener(print, host="127.0.0.2")
    assert listener.ip == "127.0.0.2"
    with socket.socket() as other:  # ours, so that the refusal is not a stranger's
        other.bind((HOST, listener.port))
        with pytest.raises(ConnectionRefusedError):
            await home.create_endpoint(HOST, listener.port)


def test_addresses():
    assert ucx.get_address("lo") == HOST
    assert ipaddress.ip_address(ucx.get_address()).version == 4
    with pytest.raises(ValueError, match=r"no interface 'nothing'.* lo"):
        ucx.get_address("nothing")
