"""A sender that outruns its receiver is held, and programs that wait for each other go on."""

import asyncio
import itertools

import numpy as np
import pytest
from support.endpoints import LARGE, MODES, asynchronous, carries, connected, context, data, until

from sdmacoll.ucx import _window

ROOM = 256  # messages of NBYTES that fit the window below
NBYTES, WINDOW = 500, ROOM * 8192
MOST = ROOM * 5 // 4 + 8  # with those that no receipt covers


@pytest.fixture(autouse=True)
def frequent_questions(monkeypatch):
    monkeypatch.setattr(_window, "ASK_SECONDS", 0.01)


def small(mode="blocking", **options):
    return connected(context(mode, max_unread=WINDOW), **options)


class Flood:
    """Calls `send(turn)` over and over in a task, and counts the calls that returned."""

    def __init__(self, endpoint, send, count=4 * ROOM):
        self.sent, self._window = 0, endpoint._connection._window
        self.task = asyncio.create_task(self._run(send, count))

    async def _run(self, send, count):
        for turn in range(count):
            await send(turn)
            self.sent += 1

    async def stalls(self):
        await until(lambda: self._window.is_holding or self.task.done())
        await asyncio.sleep(10 * _window.ASK_SECONDS)
        return not self.task.done()


def plain(endpoint, **options):
    return Flood(endpoint, lambda turn: endpoint.send(data(NBYTES, turn)), **options)


async def all_arrive(receive, count=4 * ROOM):
    for turn in range(count):
        assert bytes(await receive(turn)) == bytes(data(NBYTES, turn))


@pytest.mark.parametrize("mode", MODES)
@asynchronous
async def test_a_sender_is_held_until_its_messages_are_read(mode):
    async with small(mode, remote_memory=True) as (near, far):  # whose server always waits
        flood = plain(near)
        assert await flood.stalls()
        assert ROOM <= flood.sent <= MOST
        await all_arrive(lambda _: far.recv())
        await flood.task


@pytest.mark.parametrize("kind", ["am", "obj", "multi", "stream", "forced", "many tags"])
@asynchronous
async def test_every_kind_of_send_is_held(kind):
    async def from_stream(_):
        await far.stream_recv(room := bytearray(NBYTES))
        return room

    async def from_group(_):
        return (await far.recv_multi())[0]

    async with small() as (near, far):
        send, receive = {
            "am": (lambda part, _: near.am_send(part), lambda _: far.am_recv()),
            "obj": (lambda part, _: near.send_obj(part), lambda _: far.recv_obj()),
            "multi": (lambda part, _: near.send_multi([part]), from_group),
            "stream": (lambda part, _: near.stream_send(part), from_stream),
            "forced": (lambda part, _: near.send(part, 7, True), lambda _: far._ctx.recv(None, 7)),
            "many tags": (near.send, lambda turn: far.recv(tag=turn)),
        }[kind]
        flood = Flood(near, lambda turn: send(data(NBYTES, turn), turn))
        assert await flood.stalls()
        assert flood.sent <= MOST
        await all_arrive(receive)
        await flood.task


@asynchronous
async def test_a_buffer_can_be_reused_as_soon_as_its_send_returns():
    async with small() as (near, far):
        buffer = np.empty(NBYTES, np.uint8)
        for turn in range(ROOM):
            buffer[:] = data(NBYTES, turn)
            await near.send(buffer)
        await all_arrive(lambda _: far.recv(), ROOM)


@asynchronous
async def test_a_backlog_holds_up_no_other_tag():
    async with small() as (near, far):
        flood = plain(near)
        assert await flood.stalls()
        for turn in range(2 * ROOM):
            sending = asyncio.create_task(near.send(data(NBYTES, turn), tag=1))
            await until(lambda: far.tag_probe(1))  # a receive that waited would widen the window
            assert np.array_equal(await far.recv(tag=1), data(NBYTES, turn))
            await sending
        assert flood.sent <= MOST
        flood.task.cancel()


@asynchronous
async def test_a_slow_reader_keeps_the_bound_though_another_receive_waits(monkeypatch):
    monkeypatch.setattr(_window, "ASK_SECONDS", 0.2)
    async with small() as (near, far):
        control, flood = asyncio.create_task(far.recv(tag="stop")), plain(near)
        await until(lambda: near._connection._window.is_holding)
        for read in range(100):
            await far.recv()
            await asyncio.sleep(0.008)
            assert flood.sent - read <= MOST
        control.cancel()
        flood.task.cancel()


@pytest.mark.parametrize("wait", ["receive", "long send"])
@asynchronous
async def test_a_receiver_that_needs_something_else_first_gets_it(wait):
    async def flood_and_then_answer():
        await plain(near).task
        await (near.send(b"last", tag=1) if wait == "receive" else near.recv(tag=1))

    async with small() as (near, far):
        waiting = far.recv(tag=1) if wait == "receive" else far.send(data(LARGE), tag=1)
        await asyncio.gather(flood_and_then_answer(), waiting)
        await all_arrive(lambda _: far.recv())
        flood = plain(near)  # and the window is narrow again
        assert await flood.stalls()
        assert flood.sent <= MOST
        flood.task.cancel()


@asynchronous
async def test_two_sides_that_both_send_first_finish():
    async def send_and_then_receive(end):
        await plain(end).task
        await all_arrive(lambda _: end.recv())

    async with small() as ends:
        await asyncio.gather(*map(send_and_then_receive, ends))


@asynchronous
async def test_a_held_send_is_delivered_though_it_is_cancelled():
    async with small() as (near, far):
        flood = plain(near)
        assert await flood.stalls()
        flood.task.cancel()
        await all_arrive(lambda _: far.recv(), flood.sent + 1)
        assert not far.tag_probe()
        assert await carries(near, far)


@pytest.mark.parametrize("how", ["close", "abort", "lose"])
@asynchronous
async def test_the_end_of_a_connection_frees_a_held_sender(how):
    async with small() as (near, far):
        flood = plain(near)
        assert await flood.stalls()
        await near.close() if how == "close" else (near if how == "abort" else far).abort()
        with pytest.raises(ConnectionResetError if how == "lose" else ConnectionAbortedError):
            await flood.task
        await near._connection.wait_closed()
        assert not near._connection._receipts
        if how == "close":
            await all_arrive(lambda _: far.recv(), flood.sent)


@asynchronous
async def test_a_long_hold_is_logged_once(monkeypatch, caplog):
    monkeypatch.setattr(_window, "WARN_SECONDS", 0.03)
    async with small() as (near, _):
        flood = plain(near)
        await until(lambda: caplog.records)
        assert await flood.stalls()
        (record,) = caplog.records
        assert f"max_unread from {WINDOW}" in record.getMessage()
        flood.task.cancel()


@asynchronous
async def test_tags_that_are_used_once_and_read_never_fill_the_window():
    async with small() as (near, far):
        for tag, nbytes in zip(range(4 * ROOM), itertools.cycle([8, NBYTES])):
            await near.send(data(nbytes, tag), tag)
            assert np.array_equal(await far.recv(tag=tag), data(nbytes, tag))
