"""Bad arguments, bad peers and cancellation."""

import asyncio
import errno
import signal
import socket
import struct
import sys
import threading

import numpy as np
import pytest
from support.endpoints import (
    HOST,
    LARGE,
    MODES,
    PEER,
    asynchronous,
    carries,
    connected,
    context,
    data,
    port_of,
    started,
    until,
)

from sdmacoll import ucx
from sdmacoll.ucx import _connection


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(_connection, "GRACE_SECONDS", 0.05)


async def times_out(work):
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(work, 0.02)


@pytest.mark.parametrize("mode", MODES)
@asynchronous
async def test_a_refusal_and_a_port_in_use(mode):
    home = context(mode)
    async with connected(home) as ends:
        with socket.socket() as deaf:
            deaf.bind((HOST, 0))
            port = deaf.getsockname()[1]
            with pytest.raises(ConnectionRefusedError, match=f"{HOST} port {port}"):
                await home.create_endpoint(HOST, port)
            deaf.listen()
            with pytest.raises(OSError, match=f"port {port} is in use") as caught:
                home.create_listener(print, port, host=HOST)
            assert caught.value.errno == errno.EADDRINUSE
            with pytest.raises(TimeoutError, match="connect_timeout"):
                await home.create_endpoint(HOST, port, connect_timeout=0.05)
            await times_out(home.create_endpoint(HOST, port))
        assert await carries(*ends)


@asynchronous
async def test_silent_and_strange_clients_are_dropped():
    home, accepted = context(), []
    listener = home.create_listener(accepted.append, host=HOST, connect_timeout=0.3)
    driver = home._driver
    good = await home.create_endpoint(HOST, listener.port)
    silent, strange = (
        _connection.Connection(driver, driver.worker.dial(HOST, listener.port), "us") for _ in "ab"
    )
    await strange.send([memoryview(bytes(16))], None)
    reader, writer = await asyncio.open_connection(HOST, listener.port)
    assert await reader.read() == b""
    writer.close()
    await until(lambda: silent.lost and strange.lost)
    assert len(accepted) == 1
    assert await carries(good, accepted[0])


@pytest.mark.parametrize("mode", MODES)
@asynchronous
async def test_a_killed_peer(mode):
    home = context(mode)
    async with connected(home) as ends, started(sys.executable, PEER, "sdmacoll.ucx") as server:
        endpoint = await home.create_endpoint(HOST, await port_of(server))
        waits = asyncio.gather(
            endpoint.recv(),
            endpoint.am_recv(),
            endpoint.stream_recv(bytearray(4)),
            endpoint.send(data(LARGE), tag="unread"),
            return_exceptions=True,
        )
        await asyncio.sleep(0.01)
        server.kill()
        assert [isinstance(error, ConnectionResetError) for error in await waits] == [True] * 4
        assert endpoint.closed
        with pytest.raises(ConnectionResetError, match=f"{HOST} port"):
            await endpoint.send(b"x")
        await endpoint.close()
        assert await carries(*ends)


@asynchronous
async def test_close_gives_up_on_a_stopped_peer():
    async with started(sys.executable, PEER, "sdmacoll.ucx") as server:
        home = context("thread")
        endpoint = await home.create_endpoint(HOST, await port_of(server))
        server.send_signal(signal.SIGSTOP)
        overflowing = [bytes(4000)] * 1000 + [data(LARGE)]
        sending = asyncio.create_task(endpoint.send_multi(overflowing, tag="unread"))
        await asyncio.sleep(0)
        await endpoint.close(period=50_000_000)
        with pytest.raises(ConnectionAbortedError, match=r"0\.05 s"):
            await sending
        await until(lambda: not home._driver._polling)  # though the peer's queue stays full
        async with connected(home) as ends:
            assert await carries(*ends)


@pytest.mark.parametrize("nbytes", [100, LARGE])
@asynchronous
async def test_a_short_buffer_is_untouched_and_loses_nothing(nbytes):
    async with connected() as (near, far):
        sending, short = asyncio.create_task(near.send(data(nbytes))), np.zeros(nbytes - 1, "u1")
        with pytest.raises(ValueError, match=f"{nbytes} bytes and the buffer only {nbytes - 1}"):
            await far.recv(short)
        assert not short.any()
        assert np.array_equal(await far.recv(), data(nbytes))
        await sending


@asynchronous
async def test_lengths_from_the_wire_are_limited(monkeypatch):
    monkeypatch.setenv("SDMACOLL_MAX_MESSAGE", "1k")
    async with connected() as (near, far):
        assert await carries(near, far, 1024)
        await near.send(data(1025))
        await near.am_send(data(1025))
        await near.send(struct.pack("Q", 2**62), tag=1)
        await near.send_multi([data(600), data(600)], tag=2)
        for work in (far.recv(), far.am_recv(), far.recv_obj(1, pytest.fail), far.recv_multi(2)):
            with pytest.raises(ValueError, match=r"limit of 1024\. Raise max_message_size"):
                await work
        await far.recv(room := np.zeros(1025, np.uint8))
        assert np.array_equal(room, data(1025))


@asynchronous
async def test_the_wrong_kind_of_receive_consumes_nothing():
    async with connected() as (near, far):
        await near.send(b"plain")
        for receive in (far.recv_obj, far.recv_multi):
            with pytest.raises(ValueError, match="is not from send_"):
                await receive()
        assert bytes(await far.recv()) == b"plain"
        await near.send_obj(b"object")
        with pytest.raises(ValueError, match="read-only"):
            await far.recv_obj(allocator=bytes)
        assert await far.recv_obj() == b"object"


@pytest.mark.parametrize("mode", MODES)
@asynchronous
async def test_a_cancelled_receive_gives_its_buffer_back(mode):
    async with connected(context(mode)) as (near, far):
        given_back = np.zeros(LARGE, np.uint8)
        await times_out(far.recv(given_back))
        assert await carries(near, far)
        await near.stream_send(b"ab")
        await times_out(far.stream_recv(given_back))
        await near.stream_send(b"cd")
        await far.stream_recv(letters := bytearray(4))
        assert letters == b"abcd"
        await near.send(struct.pack("Q", 4))
        await times_out(far.recv_obj())
        await near.send(b"late")
        assert await far.recv_obj() == b"late"
        assert not given_back.any()


@pytest.mark.parametrize("mode", MODES)
@asynchronous
async def test_cancelling_at_any_moment_loses_nothing(mode, monkeypatch):
    monkeypatch.setattr(_connection, "GRACE_SECONDS", 30)
    async with connected(context(mode)) as (near, far):
        for turn in range(24):
            sent = data(LARGE if turn % 2 else 10, turn)
            buffer = np.zeros_like(sent)
            receiving = asyncio.create_task(far.recv(buffer))
            sending = asyncio.create_task(near.send(sent))
            for _ in range(turn // 2):
                await asyncio.sleep(0)
            receiving.cancel()
            await asyncio.wait([receiving])
            if receiving.cancelled():
                buffer[:] = 0
                assert np.array_equal(await far.recv(), sent)
                assert not buffer.any()
            else:
                assert np.array_equal(buffer, sent)
            await sending


@pytest.mark.usefixtures("short_grace")
@asynchronous
async def test_a_cancelled_send_that_nobody_takes_ends_its_connection_only():
    home = context()
    async with connected(home) as (near, far), connected(home) as others:
        await times_out(near.send(data(LARGE)))
        with pytest.raises(ConnectionAbortedError, match="cancelled transfer"):
            await near.send(b"x")
        await until(lambda: far.closed)
        with pytest.raises(ConnectionResetError):
            await far.recv()
        assert await carries(*others)


@pytest.mark.parametrize("how", ["close", "abort"])
@asynchronous
async def test_ending_a_connection_wakes_its_waiters(how):
    async with connected() as (near, far):
        waits = asyncio.gather(near.recv(), near.recv(), far.recv(), return_exceptions=True)
        await asyncio.sleep(0)
        for _ in range(2):
            await near.close() if how == "close" else near.abort()
        kinds = [ConnectionAbortedError, ConnectionAbortedError, ConnectionResetError]
        assert list(map(isinstance, await waits, kinds)) == [True] * 3


@asynchronous
async def test_a_failing_callback_is_logged_and_the_listener_goes_on(caplog):
    home = context()
    listener = home.create_listener(lambda endpoint: 1 / 0, host=HOST)
    for _ in range(2):
        with pytest.raises(ConnectionResetError):
            await (await home.create_endpoint(HOST, listener.port)).recv()
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError] * 2


@asynchronous
async def test_a_client_that_leaves_is_not_logged_as_an_error(caplog):
    home, accepted = context(), []

    def fail_before_the_end_is_reported(endpoint):
        accepted.append(endpoint)
        raise endpoint._connection.error()

    listener = home.create_listener(fail_before_the_end_is_reported, host=HOST)
    endpoint = await home.create_endpoint(HOST, listener.port)
    await until(lambda: accepted and endpoint.closed)
    assert not caplog.records


@asynchronous
async def test_only_its_own_loop_closes_a_context():
    home, closers = context(), []
    async with connected(home) as (near, _):
        close = near._connection.close
        near._connection.close = lambda: (closers.append(threading.current_thread()), close())
        await asyncio.to_thread(home._driver.close)  # as happens at exit
        await until(lambda: closers)
        assert closers == [threading.current_thread()]


@asynchronous
async def test_bad_arguments():
    home = context()
    async with connected(home) as (near, far):
        for kind, words, call in [
            (TypeError, "not a str", lambda: near.send("text")),
            (TypeError, "Python objects", lambda: near.send(np.array([None]))),
            (ValueError, "C-contiguous", lambda: near.send(np.arange(9)[::2])),
            (ValueError, "read-only", lambda: far.recv(b"frozen")),
            (TypeError, "not 1.5", lambda: near.send(b"x", 1.5)),
            (ValueError, "not -1", lambda: near.send(b"x", -1, force_tag=True)),
            (TypeError, "list or a tuple", lambda: near.send_multi(b"x")),
            (TypeError, "not a int", lambda: near.send_multi([b"x", 3])),
            (ValueError, "not 70000", lambda: home.create_endpoint(HOST, 70000)),
            (TypeError, "not '80'", lambda: home.create_listener(print, "80")),
            (TypeError, "function", lambda: home.create_listener(None)),
            (ValueError, "not 'eager'", lambda: context("eager")),
            (ValueError, "not -1", lambda: context(max_message_size=-1)),
            (ValueError, "RNDV_SCHEME=x", lambda: ucx.ApplicationContext({"RNDV_SCHEME": "x"})),
        ]:
            with pytest.raises(kind, match=words):
                await call()
        for call in (
            lambda: asyncio.run(near.send(b"x")),
            near.abort,
            lambda: home.create_listener(print, host=HOST),
        ):
            with pytest.raises(RuntimeError, match="another thread"):
                await asyncio.to_thread(call)
        assert await carries(near, far)
