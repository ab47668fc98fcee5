"""The rest of ucxx's interface: errors, callbacks, probes, worker addresses and the context."""

import asyncio
import gc
import pickle
import socket
import sys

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
    started,
    until,
)

import sdmacoll
from sdmacoll import ucx
from sdmacoll.ucx import exceptions as errors
from sdmacoll.ucx.types import Tag, UCXAddress


@asynchronous
async def test_an_error_is_both_ucxx_s_and_python_s():
    async def fails(ours, built_in, call):
        with pytest.raises(ours) as caught:
            await call()
        copy = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(copy, built_in)
        assert isinstance(copy, errors.UCXError)
        assert not isinstance(copy, errors.UCXNoMemoryError)

    home = context(max_message_size=4)
    with socket.socket() as deaf:
        deaf.bind((HOST, 0))
        port = deaf.getsockname()[1]

        def dial():
            return home.create_endpoint(HOST, port, connect_timeout=seconds)

        seconds = 30
        await fails(errors.UCXUnreachableError, ConnectionRefusedError, dial)
        deaf.listen()
        seconds = 0.05
        await fails(errors.UCXTimedOutError, TimeoutError, dial)
        await fails(errors.UCXBusyError, OSError, lambda: home.create_listener(id, port, host=HOST))
    await fails(
        errors.UCXInvalidParamError, ValueError, lambda: ucx.ApplicationContext({"SEG_SIZE": "x"})
    )
    async with connected(home) as (near, far):
        await near.send(b"12345")
        await fails(errors.UCXMessageTruncatedError, ValueError, lambda: far.recv(bytearray(4)))
        await fails(errors.UCXExceedsLimitError, ValueError, far.recv)
        waits = asyncio.gather(near.am_recv(), far.am_recv(), return_exceptions=True)
        await asyncio.sleep(0)
        await near.close()
        assert [isinstance(error, errors.UCXCanceledError) for error in await waits] == [True] * 2
        await fails(errors.UCXCloseError, ConnectionAbortedError, near.recv)
        await fails(errors.UCXConnectionResetError, ConnectionResetError, far.am_recv)


@asynchronous
async def test_a_listener_counts_the_callbacks_that_are_running():
    async def serve(endpoint):
        assert bytes(await endpoint.recv()) == b"good"

    home = context()
    listener = home.create_listener(serve, host=HOST)
    assert isinstance(listener, ucx.Listener)
    assert listener.active_clients == 0
    clients = [await home.create_endpoint(HOST, listener.port) for _ in range(3)]
    assert listener.active_clients == 3
    listener.close()
    await clients[0].send(b"good")
    await until(lambda: listener.active_clients == 2)
    await clients[1].send(b"bad")
    clients[2].abort()
    await until(lambda: listener.active_clients == 0)


@asynchronous
async def test_what_an_endpoint_says_of_itself():
    home = context()
    async with connected(home) as (near, far):
        assert isinstance(near, ucx.Endpoint)
        assert near.ucp_worker == far.ucp_worker == home.ucp_worker != 0
        assert len({0, near.ucp_endpoint, far.ucp_endpoint}) == 3
        assert (near.alive, far.alive) == (True, True)
        uids = near.uid, far.uid
        await near.close()
        await until(lambda: not far.alive)
        assert not near.alive
        assert (near.uid, far.uid) == uids
    async with connected(home) as ends:
        assert len({*uids, *(end.uid for end in ends)}) == 4


@pytest.mark.parametrize("how", ["close", "abort", "lose", "drop"])
@asynchronous
async def test_the_close_callback_runs_once(how):
    home, accepted, calls = context(), asyncio.Queue(), []
    listener = home.create_listener(accepted.put, host=HOST)
    near, far = await home.create_endpoint(HOST, listener.port), await accepted.get()
    near.set_close_callback(pytest.fail)
    near.set_close_callback(lambda *args, **kwargs: calls.append((args, kwargs)), (1,), {"b": 2})
    assert await carries(near, far)
    assert not calls
    if how == "close":
        await near.close()
        assert calls
    elif how == "drop":
        near = far
    else:
        (near if how == "abort" else far).abort()
    await until(lambda: calls)
    await near.close()
    await asyncio.sleep(0)
    assert calls == [((1,), {"b": 2})]


@asynchronous
async def test_close_callbacks_that_are_late_or_wait_or_fail(caplog):
    async def fail_later():
        await asyncio.sleep(0)
        raise KeyError

    async with connected() as (near, far):
        near.set_close_callback(lambda: 1 / 0)
        far.set_close_callback(fail_later)
        await near.close()
        await until(lambda: len(caplog.records) == 2)
        assert {record.exc_info[0] for record in caplog.records} == {ZeroDivisionError, KeyError}
        near.set_close_callback((late := asyncio.Event()).set)
        await late.wait()


@pytest.mark.parametrize("from_creation", [False, True])
@asynchronous
async def test_closing_after_a_number_of_messages(from_creation):
    async with connected() as (near, far):
        assert await carries(near, far)
        with pytest.raises(errors.UCXError, match="after 0 messages, but 1 have"):
            far.close_after_n_recv(0, count_from_ep_creation=True)
        far.close_after_n_recv(5 + from_creation, from_creation)
        with pytest.raises(errors.UCXError, match="after 6 messages already"):
            far.close_after_n_recv(9)
        await asyncio.gather(near.send_obj(b"two"), far.recv_obj())
        await asyncio.gather(near.am_send(b"one"), far.am_recv())
        await asyncio.gather(near.send_multi([b"o", b"ne"]), far.recv_multi())
        assert far.alive
        assert await carries(near, far)
        assert far.closed
    async with connected() as (near, _):
        near.close_after_n_recv(0, from_creation)
        assert near.closed


@pytest.mark.parametrize("nbytes", [0, 100, LARGE])
@pytest.mark.parametrize("mode", MODES)
@asynchronous
async def test_a_probe_looks_at_a_message_or_removes_it(mode, nbytes):
    async with connected(context(mode)) as (near, far):
        assert not far.tag_probe(3, remove=True).matched
        sending = asyncio.gather(*(near.send(data(nbytes + turn), 3) for turn in range(3)))
        await until(lambda: far.tag_probe(3))
        seen = far.tag_probe(3)
        assert (seen.matched, seen.length, seen.handle) == (True, nbytes, None)
        assert not far.tag_probe()
        first = far.tag_probe(3, remove=True)
        assert first.handle
        await until(lambda: far.tag_probe(3))
        second = far.tag_probe(3, remove=True)
        assert np.array_equal(await far.recv(tag=3), data(nbytes + 2))
        with pytest.raises(ValueError, match=f"{nbytes + 1} bytes and the buffer only {nbytes}"):
            await far.recv_with_handle(bytearray(nbytes), second)
        for probed, length in [(second, nbytes + 1), (first, nbytes)]:
            room = np.full(nbytes + 5, 7, np.uint8)
            assert await far.recv_with_handle(room, probed) == length
            assert room.tobytes() == data(length).tobytes().ljust(nbytes + 5, b"\7")
        for spent in (first, seen):
            with pytest.raises(ValueError, match="holds no message"):
                await far.recv_with_handle(room, spent)
        await sending


@asynchronous
async def test_a_probe_sees_what_a_failed_receive_put_back_and_what_a_lost_peer_left():
    async with connected() as (near, far):
        await near.send(b"plain")
        await near.send(b"second")
        await near.close()
        with pytest.raises(ValueError, match="not from send_multi"):
            await far.recv_multi()
        await far.recv_with_handle(room := bytearray(5), far.tag_probe(remove=True))
        assert room == b"plain"
        await until(lambda: far.closed)
        assert far.tag_probe().length == 6
        with pytest.raises(errors.UCXCloseError):
            near.tag_probe()


@pytest.mark.parametrize("mode", MODES)
@asynchronous
async def test_contexts_talk_by_address(mode):
    here, there = context(mode), context(mode)
    address = pickle.loads(pickle.dumps(there.worker_address))
    assert isinstance(address, UCXAddress)
    assert address.length == len(address.tobytes())
    out = await here.create_endpoint_from_worker_address(address)
    await out.send(here.worker_address, 0, force_tag=True)
    theirs = ucx.get_ucx_address_from_buffer(await there.recv(None, 0))
    back = await there.create_endpoint_from_worker_address(theirs)
    for turn, nbytes in enumerate([0, 100, LARGE]):
        sent, room = data(nbytes, turn), np.zeros(nbytes, np.uint8)
        await asyncio.gather(out.send(sent, Tag(turn), True), there.recv(room, turn))
        _, echoed = await asyncio.gather(back.send(room, 9, True), out.recv(None, 9, True))
        assert np.array_equal(echoed, sent)
    for call in (lambda: out.send(b"x"), lambda: out.recv(tag=1), out.am_recv):
        with pytest.raises(ValueError, match="force_tag=True"):
            await call()
    await out.send(b"last", 2**64 - 1, force_tag=True)
    await out.close()
    await until(lambda: there.tag_probe(2**64 - 1))
    probed = there.tag_probe(2**64 - 1, remove=True)
    assert probed.sender_tag.value == 2**64 - 1
    await there.recv_with_handle(room := bytearray(4), probed)
    assert room == b"last"


@asynchronous
async def test_a_context_s_receive_can_be_cancelled_at_any_moment_and_ends_with_it():
    here, there = context(), context()
    out = await here.create_endpoint_from_worker_address(there.worker_address)
    for turn in range(8):
        receiving = asyncio.create_task(there.recv(room := np.zeros(LARGE, np.uint8), 1))
        sending = asyncio.create_task(out.send(data(LARGE, turn), 1, force_tag=True))
        for _ in range(turn):
            await asyncio.sleep(0)
        receiving.cancel()
        await asyncio.wait([receiving])
        room = await there.recv(None, 1) if receiving.cancelled() else room
        assert np.array_equal(room, data(LARGE, turn))
        await sending
    out.abort()
    receiving = asyncio.create_task(there.recv(None, 1))
    await asyncio.sleep(0)
    there._driver.close()
    with pytest.raises(errors.UCXCloseError, match="context is closed"):
        await receiving


@asynchronous
async def test_the_death_of_a_worker_is_noticed():
    program = """if True:
        import asyncio
        from sdmacoll import ucx
        async def main():
            print(ucx.get_worker_address().hex(), flush=True)
            await ucx.recv(None, 1)
            await asyncio.sleep(60)
        asyncio.run(main())"""
    home = ucx.ApplicationContext({"NET_DEVICES": "lo", "KEEPALIVE_INTERVAL": "100s"})
    async with started(sys.executable, "-c", program) as peer:
        address = bytes.fromhex((await peer.stdout.readline()).decode())
        endpoint = await home.create_endpoint_from_worker_address(address)
        await endpoint.send(data(LARGE), 1, force_tag=True)
        peer.kill()
        await peer.wait()
        with pytest.raises(errors.UCXConnectionResetError):
            await endpoint.recv(None, 1, force_tag=True)
        assert not endpoint.alive


def test_the_end_of_a_context_is_noticed_in_a_later_loop():
    here, there, ends = context(), context(), []

    @asynchronous
    async def connect():
        for home, other in [(here, there), (there, here)]:
            ends.append(await home.create_endpoint_from_worker_address(other.worker_address))

    @asynchronous
    async def lose():
        await ends[1].send(b"last", 1, force_tag=True)
        there._driver.close()
        with pytest.raises(errors.UCXConnectionResetError):
            await ends[0].recv(None, 2, force_tag=True)
        assert bytes(await ends[0].recv(None, 1, force_tag=True)) == b"last"

    connect()
    lose()
    assert not here._driver.on_attach


@asynchronous
async def test_bad_arguments(monkeypatch):
    home = context()
    address = home.worker_address
    for damaged in (b"", address[:-1], address + b"\0", b"\1" + address[1:-1] + b"?"):
        with pytest.raises(errors.UCXInvalidAddrError, match="get_worker_address"):
            await home.create_endpoint_from_worker_address(damaged)
    async with connected(home) as (near, _):
        for kind, words, call in [
            (TypeError, "not a str", lambda: ucx.get_ucx_address_from_buffer(HOST)),
            (TypeError, "not 'a'", lambda: home.recv(None, "a")),
            (ValueError, "not -1", lambda: home.tag_probe(-1)),
            (TypeError, "not 5", lambda: near.recv_with_handle(bytearray(1), 5)),
            (TypeError, "function, not 5", lambda: near.set_close_callback(5)),
            (TypeError, "cb_args .* not 5", lambda: near.set_close_callback(id, 5)),
            (TypeError, "cb_kwargs .* not 5", lambda: near.set_close_callback(id, (), 5)),
            (TypeError, "not 1.5", lambda: near.close_after_n_recv(1.5)),
            (TypeError, "loop or None, not 5", lambda: home.continuous_ucx_progress(5)),
            (ValueError, "max_unread .* not -1", lambda: context(max_unread=-1)),
            (TypeError, "max_unread .* not '1M'", lambda: context(max_unread="1M")),
        ]:
            with pytest.raises(kind, match=words):
                await call()
    monkeypatch.setenv("UCXPY_CONNECT_TIMEOUT", "soon")
    with pytest.raises(ValueError, match=r"UCXPY_CONNECT_TIMEOUT .* not 'soon'"):
        context()


@default_context()
@asynchronous
async def test_a_reset_that_raises_leaves_what_is_open_working():
    accepted = asyncio.Queue()
    listener = ucx.create_listener(accepted.put, host=HOST)
    near, far = await ucx.create_endpoint(HOST, listener.port), await accepted.get()
    with pytest.raises(errors.UCXError, match=f"listener on port {listener.port}"):
        ucx.reset()
    ucx.init()
    assert ucx.get_ucp_worker() != near.ucp_worker
    assert await carries(near, far)
    driver = near._connection.driver
    listener = near = far = None
    await until(lambda: gc.collect() >= 0 and driver.closed)


@default_context()
def test_the_default_context_describes_itself(monkeypatch):
    assert ucx.__version__ == sdmacoll.__version__
    assert ucx.__ucx_version__ == "{}.{}.{}".format(*ucx.get_ucx_version())
    monkeypatch.setenv("UCXPY_CONNECT_TIMEOUT", "7.5")
    monkeypatch.setenv("UCXPY_ENABLE_PYTHON_FUTURE", "1")
    ucx.init({"TLS": "self,posix"}, enable_delayed_submission=False)
    assert ucx.get_active_transports() == {"self", "posix"}
    assert "UCP context" in ucx.get_ucp_context_info()
    assert "UCP worker" in ucx.get_ucp_worker_info()
    home = ucx.core._get_ctx()
    assert home.connect_timeout == 7.5
    assert (home.worker.enable_delayed_submission, home.worker.enable_python_future) == (0, 1)
    ucx.stop_notifier_thread()
    assert ucx.get_ucp_worker() == home.ucp_worker != 0


@default_context()
@asynchronous
async def test_progress_moves_data_while_the_loop_is_blocked():
    ucx.init(progress_mode="blocking")
    out = await ucx.create_endpoint_from_worker_address(ucx.get_worker_address())
    sent, room = data(LARGE), np.zeros(LARGE, np.uint8)
    transfer = asyncio.gather(ucx.recv(room, 1), out.send(sent, 1, force_tag=True))
    await asyncio.sleep(0)
    assert not np.array_equal(sent, room)
    assert any([ucx.progress() for _ in range(10_000)])  # noqa: C419
    assert np.array_equal(sent, room)
    await transfer
    await out.close()


@default_context()
def test_a_loop_is_served_on_request():
    accepted, loop = [], asyncio.new_event_loop()
    listener = ucx.create_listener(accepted.append, host=HOST)
    ucx.continuous_ucx_progress(loop)

    async def visit():  # from another context, so that nothing else uses the default one
        endpoint = await context().create_endpoint(HOST, listener.port)
        await until(lambda: accepted)
        assert await carries(endpoint, accepted[0])
        await asyncio.gather(endpoint.close(), accepted[0].close())

    loop.run_until_complete(asyncio.wait_for(visit(), 60))
    listener.close()
    loop.close()
