"""The wait routine: deadlines, warnings, signals, lost peers and MPI's progress."""

import re
import resource
import signal
import threading
import time
import warnings
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI
from support import data
from support.arrays import (
    block,
    host,
    same,
    sized,
    xp,
    zeros,
)
from support.paths import NETWORK_PATHS, PATHS, connect, device_of, set_up_gpu

import sdmacoll
from sdmacoll._core.runtime import wait

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.any_route]

WORLD = MPI.COMM_WORLD


def release(ranks):
    for rank in ranks:
        WORLD.send("go", rank)


def interrupt():
    raise KeyboardInterrupt


@contextmanager
def alarm(handler):
    previous = signal.signal(signal.SIGALRM, lambda *_: handler())
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, lambda *_: None)  # or a pending handler may set it again
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_a_timeout_names_the_missing_ranks_and_reaches_them(path):
    def gather_as_latecomer():
        comm.Allgather(block(20_000, comm.rank), recv)
        if path in NETWORK_PATHS:  # where rank 0 may have sent all that this rank needs
            comm.Barrier()

    with connect(path) as first:  # so that no kernel is compiled under the timeout
        set_up_gpu(first)
    WORLD.Barrier()
    barrier = sized(1, 4)
    with connect(path, timeout=1 if WORLD.rank == 0 else None) as comm:
        set_up_gpu(comm)
        comm.Barrier()
        recv = zeros(20_000 * comm.size, "uint8", shared=True)
        if comm.rank == 0:
            with pytest.raises(
                sdmacoll.TimeoutError, match=rf"call {barrier + 1} \(Allgather"
            ) as caught:
                comm.Allgather(block(20_000, 0), recv)
            for peer in range(1, comm.size):
                assert f"rank {peer} (pid" in str(caught.value)
            assert f"last entered call {barrier} (Barrier)" in str(caught.value)
            assert isinstance(caught.value, MPI.Exception)
            assert isinstance(caught.value, TimeoutError)
            release(range(1, comm.size))
        else:
            WORLD.recv(source=0)
            with pytest.raises(
                sdmacoll.PeerLostError, match=r"rank 0 .* gave up with TimeoutError"
            ):
                gather_as_latecomer()
        WORLD.Barrier()
        if path in (*NETWORK_PATHS, "gpu"):  # where latecomers may send to each other
            assert comm.rank or not host(recv)[20_000:].any()
        else:
            assert not host(recv).any()  # latecomers did not use the grant that rank 0 took back


@pytest.mark.host_memory
@pytest.mark.mpi(min_size=3)
def test_a_timeout_names_who_holds_up_a_pending_collective(path):
    """Rank 1 would send after that collective, so it is not the cause."""
    with connect(path) as comm:
        comm.Barrier()
        if comm.rank == 0:
            comm._connected().queues.messages.team.set_timeout(1.5)
            pending = comm.Ialltoall(*np.zeros((2, comm.size, 9000)))
            with pytest.raises(
                sdmacoll.TimeoutError, match=r"for rank 1 .*Meanwhile call 2 \(Alltoall.* rank 2 \("
            ):
                comm.p2p.Recv(bytearray(), 1)
            assert not pending.Test()
        WORLD.Barrier()


@pytest.mark.host_memory
def test_with_no_timeout_a_long_wait_warns_once(path, monkeypatch):
    def on_warning(message, *_):
        messages.append(str(message))
        release([1])

    messages = []
    with connect(path) as comm, warnings.catch_warnings():
        if comm.rank == 0:
            monkeypatch.setattr(wait, "WARN_AFTER_SECONDS", 0.3)
            warnings.simplefilter("always")
            warnings.showwarning = on_warning
            comm.Barrier()
            assert len(messages) == 1
            assert all(f"rank {peer} (pid" in messages[0] for peer in range(1, comm.size))
        else:  # they come one by one, so that rank 0 goes on waiting after the warning
            WORLD.recv(source=comm.rank - 1)
            time.sleep(0.02)
            release(range(comm.rank + 1, comm.size)[:1])
            comm.Barrier()


@pytest.mark.host_memory
@pytest.mark.parametrize("path", PATHS * (MPI.get_vendor()[0] == "MPICH"))
def test_a_long_wait_inside_mpich_is_logged_once(path, monkeypatch, caplog):
    with connect(path) as comm:
        if comm.rank == 0:
            requests = [comm.p2p.Irecv(bytearray(), 1, tag) for tag in (5, 6)]
            monkeypatch.setattr(caplog.handler, "filters", [lambda _: release([1]) or True])
            with mock.patch.object(wait, "WARN_AFTER_SECONDS", 0.2):
                MPI.Request.Waitall(requests)
            (message,) = caplog.messages
            assert re.search(r"MPI's waits, a receive with tag [56] .* for rank 1 \(pid", message)
        elif comm.rank == 1:
            WORLD.recv(source=0)
            for tag in (6, 5):
                comm.p2p.Send(b"", 0, tag)
        comm.Barrier()


@pytest.mark.parametrize("call", ["Barrier", "Wait", "Recv", "wait_signal"])
def test_a_handler_runs_in_each_kind_of_wait(path, call):
    """Only the handler lets the peers come."""
    with connect(path) as comm, comm.window(1, device=device_of(path)) as win:
        if comm.rank:
            WORLD.recv(source=0)
            comm.p2p.Send(b"", 0)
            win.put_signal(b"", 0)
        ends = {
            "Barrier": comm.Barrier,
            "Wait": lambda: comm.Ibarrier().Wait(),
            "Recv": lambda: comm.rank or comm.p2p.Recv(bytearray(), 1),
            "wait_signal": lambda: comm.rank or win.wait_signal(1, 1),
        }
        ran = []
        with alarm(lambda: comm.rank or ran.append(release(range(1, comm.size)))):
            ends.pop(call)()
        assert comm.rank or ran
        for end in ends.values():
            end()
        for peer in range(2, comm.size) if comm.rank == 0 else ():
            comm.p2p.Recv(bytearray(), peer)


def test_ctrl_c_ends_a_wait_and_peers_hear_of_it(path):
    with connect(path) as comm:
        if comm.rank == 0:
            with alarm(interrupt), pytest.raises(KeyboardInterrupt):
                comm.Barrier()
            release(range(1, comm.size))
        else:
            WORLD.recv(source=0)
            with pytest.raises(sdmacoll.PeerLostError, match="gave up with KeyboardInterrupt"):
                list(map(sdmacoll.Comm.Barrier, [comm] * 2))  # rank 0 did its part of the first


@pytest.mark.parametrize("call", [lambda c: c.Dup(), lambda c: c.window(1)], ids=["Dup", "window"])
def test_a_latecomer_does_not_enter_mpi_alone(path, call):
    with connect(path) as comm:
        if comm.rank == 0:
            with alarm(interrupt), pytest.raises(KeyboardInterrupt):
                call(comm)
            release(range(1, comm.size))
        else:
            WORLD.recv(source=0)
            with pytest.raises(sdmacoll.PeerLostError, match="gave up with KeyboardInterrupt"):
                call(comm)


def test_freeing_in_the_middle_of_a_call_takes_its_buffers_back(path):
    with connect(path) as comm:
        set_up_gpu(comm)
        nbytes = 4 << 20 if path in NETWORK_PATHS else 50_000  # too long to be sent ahead
        buffer, counts = zeros(nbytes, "uint8", shared=True), [nbytes] + [0] * (comm.size - 1)
        if comm.rank == 0:
            with alarm(comm.Free), pytest.raises(sdmacoll.Error, match="closed"):
                comm.Allgatherv(block(nbytes, 0), [buffer, counts])
            release(range(1, comm.size))
        else:
            WORLD.recv(source=0)
            with pytest.raises(sdmacoll.PeerLostError, match="freed the communicator"):
                comm.Allgatherv(b"", [xp.zeros_like(buffer), counts])


def test_a_handler_or_thread_cannot_enter_a_call_in_progress(path):
    refusals = []

    def intrude():
        try:
            comm.Barrier()
        except sdmacoll.Error as error:
            refusals.append(str(error))

    def intrude_both_ways():
        intrude()
        thread = threading.Thread(target=intrude)
        thread.start()
        thread.join()
        release(range(1, comm.size))

    with connect(path) as comm:
        if comm.rank == 0:
            with alarm(intrude_both_ways):
                comm.Barrier()
            assert ["already in a collective call" in text for text in refusals] == [True, True]
        else:
            WORLD.recv(source=0)
            comm.Barrier()


def test_a_peer_that_leaves_is_named(path):
    comm = connect(path)
    win = comm.window(1, device=device_of(path))
    if comm.rank == 1:
        with pytest.raises(KeyError), comm, win:
            raise KeyError("oops")
    else:
        with pytest.raises(sdmacoll.PeerLostError, match=r"rank 1 .* left the window .*oops"):
            win.wait_signal(1, 1)
        with pytest.raises(sdmacoll.PeerLostError, match=r"rank 1 .* left the communicator .*oops"):
            comm.Barrier()


def test_waiting_keeps_mpi_moving(comm):
    sent = data.block(8 << 20, 1)
    if comm.rank == 0:
        received = np.empty_like(sent)
        request = WORLD.Irecv(received, 1)
        comm.Barrier()
        request.Wait()
        assert same(received, sent)
    else:
        if comm.rank == 1:
            WORLD.Send(sent, 0)
        comm.Barrier()


@pytest.mark.host_memory
@pytest.mark.parametrize("count", [pytest.param(0, id="Barrier"), 1, 1 << 17])
def test_a_waiter_sleeps(path, count):
    """A nap is 1 ms at most, and a yield is no voluntary switch."""
    with connect(path) as comm:
        total = np.arange(count) + comm.rank
        comm.Barrier()
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        WORLD.Barrier()
        time.sleep(0.6 * (comm.rank == 0))
        if count:
            comm.Allreduce(MPI.IN_PLACE, total, MPI.MAX)
        else:
            comm.Barrier()
        assert comm.rank == 0 or resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw > before + 30
        assert np.array_equal(total, np.arange(count) + comm.size - 1)


@pytest.mark.host_memory
def test_a_handler_never_sees_a_buffer_half_written(comm):
    """Ranks take turns to be late, so that handlers also run as the last one comes."""
    array = sdmacoll.empty(2 << 20, "int64")
    seen, is_watching = [], False

    def look(*_):
        if is_watching:
            before = set(array[::4099])
            time.sleep(2e-3)
            seen.append(before | set(array[::4099]))
        signal.setitimer(signal.ITIMER_REAL, 1e-3)

    with alarm(look):
        signal.setitimer(signal.ITIMER_REAL, 1e-3)
        for turn in range(12):
            array[:] = turn + 1
            WORLD.Barrier()
            time.sleep((8 + turn % 5) * 1e-3 * (turn % comm.size == comm.rank))
            is_watching = True
            comm.Allreduce(MPI.IN_PLACE, array)
            is_watching = False
            assert (array == (turn + 1) * comm.size).all()
    assert seen
    assert [values for values in seen if len(values) > 1] == []


@pytest.mark.host_memory
def test_a_stall_suggests_the_raw_communicator(path):
    with connect(path) as first:
        first.Barrier()
    with connect(path, timeout=0.5 if WORLD.rank == 0 else None) as comm:
        if comm.rank == 0:
            with pytest.raises(sdmacoll.TimeoutError, match="on the raw communicator"):
                comm.Barrier()
        WORLD.Barrier()
