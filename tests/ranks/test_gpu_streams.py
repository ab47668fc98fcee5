"""Order on the GPU: after the array's stream, on the caller's, and in graphs."""

import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from mpi4py import MPI
from support import data
from support.arrays import Tensor, empty, gathered, host, same, values, xp, zeros
from support.gpu import both_routes, captured, gate, new_stream, ready_comm
from support.paths import only, set_up_gpu

import sdmacoll
from sdmacoll._core.shm.planner import HEADER_SLOTS
from sdmacoll._gpu.context import this_gpu

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.gpu]
comm = pytest.fixture(ready_comm, name="comm")

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE
COUNT = 20_000  # several rounds of staging


def with_interface_only(array):
    stream = xp.cuda.get_current_stream().ptr
    interface = {"shape": array.shape, "strides": array.strides, "typestr": array.dtype.str}
    interface |= {"version": 3, "data": (array.data.ptr, False), "stream": stream}
    return SimpleNamespace(array=array, __cuda_array_interface__=interface)


@pytest.mark.parametrize("wrap", [Tensor, with_interface_only])
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("call", ["Bcast", "Ibcast", "enqueued", "Sendrecv", "put"])
def test_a_transfer_follows_the_stream_that_is_filling_its_array(comm, call, step, wrap):
    source, buffer = values(COUNT, RANK), zeros(step * COUNT, "i4")[::step]
    buffer[:] = zeros(COUNT, "i4")  # CuPy loads its copy kernel now, and not behind the gate
    filling, other = new_stream(), new_stream()
    with comm.window(COUNT, "i4", device="gpu") as win:
        with filling, gate(filling) as release:
            buffer[:] = source
            opener = threading.Timer(0.03, release)
            opener.start()
            if call == "Bcast":
                comm.Bcast(wrap(buffer))
            elif call == "Ibcast":
                comm.Ibcast(wrap(buffer)).Wait()
            elif call == "enqueued":
                comm.Bcast(wrap(buffer), stream=other)
                other.synchronize()
            elif call == "Sendrecv":
                comm.p2p.Sendrecv(wrap(buffer), RIGHT, recvbuf=win.local, source=LEFT)
            else:
                win.put_signal(wrap(buffer), RIGHT)
                win.wait_signal(LEFT, 1)
            opener.join()
        filling.synchronize()
        got, sender = (win.local, LEFT) if call in ("Sendrecv", "put") else (buffer, 0)
        assert same(got, data.values(COUNT, sender))


@pytest.mark.parametrize("room", [0, 9])
def test_an_empty_message_leaves_a_view_whose_stream_is_busy(comm, room):
    source, view = values(9, RANK, 77 + room), zeros(18, "i4")[::2]
    view[:] = source
    busy = new_stream()
    with busy, gate(busy) as release:
        opener = threading.Timer(0.03, release)
        opener.start()
        comm.p2p.Sendrecv(b"", RIGHT, recvbuf=[view, room, MPI.INT])
        opener.join()
    busy.synchronize()
    assert same(view, source)


@both_routes
def test_enqueued_calls_do_not_wait_for_a_late_peer(comm, shared):
    calls = 5 * HEADER_SLOTS
    sends = [values(500, RANK, turn) for turn in range(calls)]
    recvs, stream = zeros((calls, 500 * SIZE), "i4", shared), new_stream()
    comm.Bcast(recvs)  # by its end, peers have mapped the memory
    before = comm._calls.routes()
    if RANK != 0:
        WORLD.recv(source=0)
    for turn in range(calls):
        comm.Allgather(sends[turn], recvs[turn], stream=stream)
    comm.Barrier(stream=stream)
    if RANK == 0:
        assert not stream.done
        for peer in range(1, SIZE):
            WORLD.send("go", peer)
    stream.synchronize()
    assert same(recvs, [gathered(values, 500, SIZE, turn) for turn in range(calls)])
    assert comm._calls.routes()["push"] - before["push"] == calls * shared
    assert comm.stats() == only("gpu", calls + 3)


def test_calls_keep_their_order_across_streams(comm):
    """Each call forwards what the one before it delivered, and the first is held up."""
    chain, counts = values(COUNT, RANK), [COUNT] + [0] * (SIZE - 1)
    copies = [zeros(COUNT, "i4") for _ in range(4)]
    streams = [new_stream() for _ in range(3)]
    with gate(streams[0]):
        comm.Bcast(chain, SIZE - 1, stream=streams[0])
        for turn, copy in enumerate(copies[:3]):
            send = chain[: counts[RANK]]
            comm.Allgatherv(send, [copy, counts], stream=streams[(turn + 1) % 3])
            chain = copy
        request = comm.Iallgatherv(chain[: counts[RANK]], [copies[3], counts])
    request.Wait()
    assert same(copies, [data.values(COUNT, SIZE - 1)] * 4)


@both_routes
def test_arrays_of_the_calls_own_stream_are_reused_in_its_order(comm, shared):
    stream, places, results = new_stream(), set(), zeros((6, COUNT * SIZE), "i4")
    sends = [values(COUNT, RANK, turn) for turn in range(6)]
    results[0] = empty(COUNT * SIZE, "i4", shared)  # CuPy loads its copy kernel now
    comm.Barrier(stream=0)
    xp.cuda.Device().synchronize()
    with stream, gate(stream):
        for send, result in zip(sends, results, strict=True):
            layer = empty(COUNT * SIZE, "i4", shared)
            comm.Allgather(send, layer, stream=stream)
            result[:] = layer
            places.add(layer.data.ptr)
            del layer
    stream.synchronize()
    assert len(places) == 1
    assert same(results, [gathered(values, COUNT, SIZE, turn) for turn in range(6)])


@pytest.mark.parametrize("wrap", [lambda array: array, Tensor], ids=["CuPy", "DLPack"])
def test_the_per_thread_stream(comm, wrap):
    stream, recv = xp.cuda.Stream(ptds=True), zeros(COUNT * SIZE, "i4")
    comm.Allgather(wrap(values(COUNT, RANK)), wrap(recv), stream=stream)
    with stream:
        comm.Allreduce(MPI.IN_PLACE, recv)
    assert same(recv, gathered(values, COUNT, SIZE) * SIZE)


def test_an_enqueued_call_keeps_the_arrays_of_another_stream(comm):
    recv, send = zeros(COUNT * SIZE, "i4"), values(COUNT, RANK)
    stream = new_stream()
    with gate(stream):
        comm.Allgather(send, recv, stream=stream)
        where = send.data.ptr
        del send
        assert where not in [array.data.ptr for array in [empty(COUNT, "i4") for _ in range(8)]]
    stream.synchronize()
    assert same(recv, gathered(values, COUNT, SIZE))


@pytest.mark.parametrize(("shared", "step"), [(False, 1), (True, 1), (False, 2)])
def test_a_graph_is_replayed_with_new_data_among_eager_calls(comm, shared, step):
    send, eager = zeros(step * COUNT, "i4")[::step], zeros(7 * SIZE, "i4")
    recv, note = zeros(step * COUNT * SIZE, "i4", shared)[::step], zeros(3, "i4")
    stream = new_stream()

    def calls():
        comm.Allgather(send, recv, stream=stream)
        comm.Barrier(stream=stream)
        comm.Bcast(note, SIZE - 1, stream=stream)

    graph = captured(stream, calls)
    assert not host(recv).any()
    with stream:
        for turn in range(6):
            send[:], note[:] = values(COUNT, RANK, turn), values(3, RANK, turn)
            small = values(7, RANK, turn)
            graph.launch(stream)
            if turn % 3 == 0:
                comm.Allgather(small, eager)
            elif turn % 3 == 1:
                comm.Allgather(small, eager, stream=stream)
            else:
                comm.Iallgather(small, eager).Wait()
            stream.synchronize()
            assert same(recv, gathered(values, COUNT, SIZE, turn))
            assert same(note, data.values(3, SIZE - 1, turn))
            assert same(eager, gathered(values, 7, SIZE, turn))


def test_a_blocking_stream_is_captured_after_an_array_of_the_null_one_was_dropped(comm):
    """Nothing may be put on the null stream meanwhile, though packing looks for free memory."""
    send, recv = zeros(18, "i4")[::2], zeros(9 * SIZE, "i4")
    send[:], stream = values(9, RANK), xp.cuda.Stream()
    empty(9, shared=True)
    captured(stream, lambda: comm.Allgather(send, recv, stream=stream)).launch(stream)
    stream.synchronize()
    assert same(recv, gathered(values, 9, SIZE))


def test_a_later_capture_may_call_on_a_forked_stream(comm):
    total, stream, fork = zeros(9, "i4"), new_stream(), new_stream()
    captured(stream, lambda: comm.Allreduce(MPI.IN_PLACE, total, stream=stream))

    def forked():
        fork.wait_event(stream.record())
        comm.Allreduce(MPI.IN_PLACE, total, stream=fork)
        stream.wait_event(fork.record())

    graph = captured(stream, forked)
    with stream:
        total[:] = values(9, RANK)
        graph.launch(stream)
    stream.synchronize()
    assert same(total, sum(data.values(9, rank) for rank in range(SIZE)))


def test_a_capture_does_not_keep_the_callers_arrays(comm):
    array, stream = zeros(COUNT, "i4"), new_stream()
    before = sys.getrefcount(array)
    captured(stream, lambda: comm.Bcast(array, stream=stream))
    comm.Barrier()
    assert sys.getrefcount(array) == before


def test_calls_that_run_ahead_share_their_private_copies(comm):
    array, stream, heap = values(COUNT * SIZE, RANK), new_stream(), this_gpu().heap
    with stream:
        comm.Alltoall(MPI.IN_PLACE, array, stream=stream)
        stream.synchronize()
        before = heap.taken
        with gate(stream):
            for _ in range(9):
                comm.Alltoall(MPI.IN_PLACE, array, stream=stream)
            assert heap.taken - before < 2 * array.nbytes
    stream.synchronize()
    assert same(array, data.values(COUNT * SIZE, RANK))


@both_routes
def test_a_replay_after_free_harms_no_other_memory(comm, shared):
    send, recv = values(COUNT, RANK), zeros(COUNT * SIZE, "i4", shared)
    stream = new_stream()
    with comm.Dup() as doomed:
        set_up_gpu(doomed)
        graph = captured(stream, lambda: doomed.Allgather(send, recv, stream=stream))
    comm.Barrier()
    with comm.Dup() as heir, heir.window(COUNT, "i4", device="gpu") as win:
        set_up_gpu(heir)
        graph.launch(stream)
        stream.synchronize()
        heir.Allgather(values(COUNT, RANK, 1), recv)
        assert same(recv, gathered(values, COUNT, SIZE, 1))
        assert not host(win.local).any()


@pytest.mark.parametrize("in_graph", [False, True])
def test_a_window_on_a_stream(comm, in_graph):
    source, fetched = zeros(2 * COUNT, "i4")[::2], zeros(2 * COUNT, "i4")[::2]
    stream = new_stream()
    with comm.window(COUNT, "i4", device="gpu") as win, stream:

        def send():
            win.put(source[:5], RIGHT, stream=stream)
            win.put_signal(source[5:], RIGHT, offset=5, stream=stream)
            win.quiet(stream=stream)
            win.get(fetched, RIGHT, stream=stream)

        send = captured(stream, send).launch if in_graph else send
        for turn in range(1, 4):
            source[:] = values(COUNT, RANK, turn)
            with gate(stream):  # so none of these may wait for the stream
                send()
                win.wait_signal(LEFT, turn, stream=stream)
            stream.synchronize()
            assert same(win.local, data.values(COUNT, LEFT, turn))
            assert same(fetched, data.values(COUNT, RANK, turn))
            comm.Barrier()


def test_many_enqueued_puts_from_temporaries(comm):
    stream, rows = new_stream(), 300  # more than a window holds on to
    with comm.window((rows, 3), "i4", device="gpu") as win:
        for row in range(rows):
            win.put(values(3, RANK, row), RIGHT, offset=3 * row, stream=stream)
        win.put_signal(b"", RIGHT, stream=stream)
        win.wait_signal(LEFT, 1)
        assert same(win.local, [data.values(3, LEFT, row) for row in range(rows)])


def test_what_cannot_be_captured_says_so_and_spoils_nothing(comm):
    buffer, stream = values(5, RANK), new_stream()
    recv = zeros(5 * SIZE, "i4")
    with comm.Dup() as fresh:
        cases = [
            ("first on the GPU", lambda: fresh.Bcast(buffer, stream=stream)),
            ("has a host array", lambda: comm.Allgather(np.ones(5, "i4"), recv, stream=stream)),
        ]
        for message, call in cases:
            with pytest.raises(ValueError, match=f"cannot be captured.*{message}"):
                captured(stream, call)
        for communicator in (fresh, comm):
            communicator.Bcast(buffer, stream=stream)
    stream.synchronize()
    assert same(buffer, data.values(5, 0))


def test_bad_streams(comm):
    with pytest.raises(TypeError, match="stream must be"):
        comm.Barrier(stream="default")
    with pytest.raises(ValueError, match="buf is in host memory"):
        comm.Bcast(np.zeros(3), stream=new_stream())
    with comm.window(1) as win, pytest.raises(ValueError, match="window is in host memory"):
        win.quiet(stream=new_stream())
    with comm.window(1, device="gpu") as win, pytest.raises(ValueError, match="dst must be"):
        win.get(np.zeros(1), 0, stream=new_stream())
    assert comm.stats() == only("gpu", 1)


def test_a_stream_may_be_a_handle_and_the_null_one(comm):
    stream = new_stream()
    for turn, named in enumerate([stream.ptr, SimpleNamespace(cuda_stream=stream.ptr), 0]):
        recv = sdmacoll.empty(9 * SIZE, "i4", device="gpu")
        comm.Allgather(values(9, RANK, turn), recv, stream=named)
        stream.synchronize()
        assert same(recv, gathered(values, 9, SIZE, turn))
