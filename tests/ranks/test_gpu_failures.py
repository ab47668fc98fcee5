"""A kernel whose peer disagrees, leaves or never comes ends, and Python raises the reason."""

import threading
from contextlib import suppress

import numpy as np
import pytest
from mpi4py import MPI
from support import data
from support.arrays import host, same, values, xp, zeros
from support.gpu import captured, gate, kernel, launch, new_stream
from support.paths import GPUS_ARE_OFF_NODE, connect, set_up_gpu

import sdmacoll
from sdmacoll._gpu.context import this_gpu

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.gpu]

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
WAITS = ["enqueued", "replayed", "wait_signal", "user's kernel"]


@pytest.fixture(scope="module", autouse=True)
def _compiled():
    """So that no timeout has to cover a compiler."""
    kernel("receive")
    with connect("gpu") as comm:
        set_up_gpu(comm)
    WORLD.Barrier()


def start_waiting(how, comm, win, stream):
    """For rank 1, on the stream. Returns what must raise afterwards."""
    if how == "enqueued":
        comm.Barrier(stream=stream)
    elif how == "replayed":
        stream.synchronize()
        comm.graph.launch(stream)
    elif how == "wait_signal":
        win.wait_signal(1, 1, stream=stream)
    else:
        launch("receive", stream, win.device_handle(), win.local, np.int32(1))
    return comm.Barrier if how in WAITS[:2] else win.quiet


def prepared(comm):
    set_up_gpu(comm)
    stream = new_stream()
    comm.graph = captured(stream, lambda: comm.Barrier(stream=stream))
    return comm.window(1, "i4", device="gpu"), stream


@pytest.mark.parametrize("how", WAITS)
def test_a_peer_that_leaves(how):
    with connect("gpu") as comm:
        win, stream = prepared(comm)
        if RANK != 1:
            next_call = start_waiting(how, comm, win, stream)
        WORLD.Barrier()
        if RANK == 1:
            with pytest.raises(KeyError), comm, win:
                raise KeyError("oops")
        else:
            stream.synchronize()
            with pytest.raises(sdmacoll.PeerLostError, match=r"rank 1 .*oops"):
                next_call()
            assert not host(win.local).any()
        WORLD.Barrier()
        win.close()


def test_a_peer_that_never_comes():
    """All the kinds of wait at once, since each takes a whole timeout."""
    comms = [connect("gpu", timeout=2 if RANK == 0 else None) for _ in WAITS]
    windows, streams = zip(*map(prepared, comms), strict=True)
    if RANK == 0:
        next_calls = list(map(start_waiting, WAITS, comms, windows, streams))
        # A replay has the number of the call that was captured.
        calls = [r"call 7 \(Barrier.*", r"call 4 \(Barrier.*", *["wait_signal for signal 0"] * 2]
        for call, next_call, stream in zip(calls, next_calls, streams, strict=True):
            stream.synchronize()
            words = rf"after 2 s: {call} .*on rank 0 is waiting for .*rank 1 \(pid"
            with pytest.raises(sdmacoll.TimeoutError, match=words):
                next_call()
    WORLD.Barrier()
    for comm, win in zip(comms, windows, strict=True):
        win.close()
        comm.Free()


@pytest.mark.parametrize("call", ["Bcast", pytest.param("Ibcast", marks=pytest.mark.full)])
def test_a_peer_whose_stream_never_gets_there(call):
    with connect("gpu", timeout=2 if RANK == 0 else None) as comm:
        set_up_gpu(comm)
        buffer, stream = values(9, RANK), new_stream()
        blocking = comm.Bcast if call == "Bcast" else lambda array: comm.Ibcast(array).Wait()
        if RANK == 1:
            with stream, gate(stream) as release:
                threading.Thread(target=lambda: (WORLD.recv(source=0), release())).start()
                with pytest.raises(sdmacoll.PeerLostError, match="gave up with TimeoutError"):
                    blocking(buffer)
        elif RANK == 0:
            with pytest.raises(sdmacoll.TimeoutError, match=r"rank 1 \(pid"):
                blocking(buffer)
        else:
            with pytest.raises(sdmacoll.PeerLostError):  # on another machine, the data may come
                blocking(buffer), comm.Barrier()
        if RANK == 0:
            WORLD.send("go", 1)
        xp.cuda.Device().synchronize()
        WORLD.Barrier()


def test_the_timeout_of_an_enqueued_wait_is_raised_by_close():
    with connect("gpu") as comm:
        win = comm.window(1, device="gpu")
        if RANK == 0:
            win.wait_signal(1, 1, timeout=0.05, stream=new_stream())
            with pytest.raises(sdmacoll.TimeoutError, match=r"after 0\.05 s"):
                win.close()
        WORLD.Barrier()
        win.close()


@pytest.mark.parametrize("raiser", ["Barrier", "Free"])
@pytest.mark.parametrize("how", WAITS[:2])
def test_sizes_that_differ(how, raiser):
    comm = connect("gpu").Dup()
    set_up_gpu(comm)
    buffers = [values(count, RANK) for count in (3, 5)]
    stream = new_stream()
    if how == "enqueued":
        comm.Bcast(buffers[RANK == 1], stream=stream)
    else:
        graphs = [captured(stream, lambda b=b: comm.Bcast(b, stream=stream)) for b in buffers]
        WORLD.Barrier()
        graphs[RANK == 1].launch(stream)
    stream.synchronize()
    if GPUS_ARE_OFF_NODE and RANK > 1 and (how, raiser) == ("replayed", "Free"):
        with suppress(sdmacoll.MismatchError):  # a replay has no header, and its data was right
            comm.Free()
        return
    with pytest.raises(sdmacoll.MismatchError) as caught:
        getattr(comm, raiser)()
    assert all(f"Bcast of {nbytes} bytes" in str(caught.value) for nbytes in (12, 20))
    assert f"disagree on call {4 + (how == 'replayed' and RANK == 1)}:" in str(caught.value)
    if raiser == "Barrier":
        comm.Free()
    assert comm == MPI.COMM_NULL
    with pytest.raises(sdmacoll.Error, match="closed"):
        comm.p2p.Iprobe()


def test_free_raises_what_only_the_headers_show():
    comm = connect("gpu")
    set_up_gpu(comm)
    if RANK == 0:
        comm.Bcast(values(3, 0), stream=new_stream())
    with pytest.raises(sdmacoll.MismatchError, match="Barrier"):
        comm.Barrier() if RANK else comm.Free()
    WORLD.Barrier()
    comm.Free()


def test_a_late_peer_does_not_write_to_the_buffer_of_a_call_that_gave_up():
    with connect("gpu", timeout=1 if RANK == 0 else None) as comm:
        buffer, stream = zeros(20_000, "i4", shared=True), new_stream()
        comm.Bcast(buffer)  # by its end, peers have mapped the memory
        source = values(20_000, RANK)
        if RANK == 0:
            comm.Bcast(buffer, 1, stream=stream)
            stream.synchronize()
        WORLD.Barrier()

        def come_late():
            for _ in range(1 if RANK == 0 else 2):
                comm.Bcast(source, 1, stream=stream)
                stream.synchronize()
            comm.Barrier()

        with pytest.raises((sdmacoll.TimeoutError, sdmacoll.PeerLostError)):
            come_late()
        WORLD.Barrier()
        assert not host(buffer).any()


def test_a_kernel_that_starts_after_its_communicator_is_gone_does_nothing():
    recv, send = zeros(9 * SIZE, "i4", shared=True), values(9, RANK)
    with connect("gpu") as heir:
        comm = connect("gpu")
        comm.Bcast(recv)
        stream = new_stream()
        with gate(stream):
            comm.Allgather(send, recv, stream=stream)
            with pytest.raises(KeyError), comm:
                raise KeyError("oops")
            WORLD.Barrier()
            this_gpu().reclaim()
            win = heir.window(20_000, "i4", device="gpu")  # takes the memory that is free by now
        stream.synchronize()
        heir.Barrier()
        assert not host(recv).any()
        assert not host(win.local).any()
        win.close()


@pytest.mark.parametrize("first", [False, True], ids=["later", "first"])
@pytest.mark.parametrize("call", ["Allgather", "Iallgather"])
def test_a_host_array_against_a_gpu_array(call, first):
    with connect("gpu") as comm:
        if not first:
            set_up_gpu(comm)
        recv = (np.zeros if RANK == 1 else zeros)(5 * SIZE, "i4")
        with pytest.raises(sdmacoll.MismatchError, match="GPU"):
            (getattr(comm, call)(values(5, RANK), recv) or MPI.REQUEST_NULL).Wait()
        assert not host(recv).any()


def test_set_ups_that_cross_on_one_mpi_handle():
    """As two threads could make them."""
    with connect("gpu") as first, connect("gpu") as second:
        with pytest.raises(sdmacoll.Error, match="setting up their GPUs at once"):
            (second if RANK else first)._set_up_gpu()
        buffer = values(3, RANK)
        first.Bcast(buffer)
        assert same(buffer, data.values(3, 0))


def test_a_host_window_against_a_gpu_window():
    with connect("gpu") as comm, pytest.raises(sdmacoll.MismatchError, match="device='gpu'"):
        comm.window(4, device="gpu" if RANK else "cpu")
