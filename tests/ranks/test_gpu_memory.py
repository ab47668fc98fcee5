"""GPU arrays beside host ones, users' kernels, and what stays behind."""

import gc

import numpy as np
import pytest
import simulated_gpu
from mpi4py import MPI
from support import data
from support.arrays import empty, gathered, host, same, values, xp, zeros
from support.gpu import launch, new_stream
from support.paths import connect, only, set_up_gpu

import sdmacoll
from sdmacoll._gpu.context import this_gpu

pytestmark = [pytest.mark.mpi, pytest.mark.gpu]

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE
KINDS = {"host": (data.values, np.zeros), "gpu": (values, zeros)}


@pytest.fixture
def comm():
    with connect("gpu") as comm:
        yield comm


@pytest.mark.parametrize("count", [3, 40_000])
@pytest.mark.parametrize(("source", "target"), [("host", "gpu"), ("gpu", "host")])
def test_host_and_gpu_arrays_mix(comm, source, target, count):
    make, allocate = KINDS[source][0], KINDS[target][1]
    recv, message = allocate(count * SIZE, "i4"), allocate(2 * count, "i4")[::2]
    comm.Allgather(make(count, RANK), recv)
    assert same(recv, gathered(values, count, SIZE))
    comm.Iallgather(make(count, RANK, 1), recv).Wait()
    assert same(recv, gathered(values, count, SIZE, 1))
    assert comm.stats() == only("gpu" if target == "gpu" else "shm", 2)
    comm.p2p.Sendrecv(make(count, RANK, 2), RIGHT, recvbuf=message, source=LEFT)
    assert same(message, data.values(count, LEFT, 2))
    for device in ("cpu", "gpu"):
        with comm.window(count, "i4", device=device) as win:
            win.put_signal(make(count, RANK, 3), RIGHT)
            win.wait_signal(LEFT, 1)
            comm.Barrier()
            win.get(message, RIGHT)
            win.quiet()
            assert same([win.local, message], [data.values(count, r, 3) for r in (LEFT, RANK)])
            comm.Barrier()


def test_records_and_their_fields_move_though_dlpack_cannot_describe_them(comm):
    record = np.dtype([("key", "i4"), ("value", "c8")])
    send, recv = values(15, RANK).view(record), zeros(5 * SIZE, record, shared=True)
    comm.Allgather(send, recv)
    expected = gathered(values, 15, SIZE)
    assert same(recv.view("i4"), expected)
    field, fields = xp.ndarray(5, "c8", send.data + 4, strides=(12,)), zeros(5 * SIZE, "c8")
    comm.Allgather(field, fields)
    assert host(fields).tobytes() == expected.view(record)["value"].tobytes()
    with comm.window(5, record, device="gpu") as win:
        win.put_signal(send, RIGHT)
        win.wait_signal(LEFT, 1)
        assert same(win.local.view("i4"), data.values(15, LEFT))


def test_an_irregular_datatype_is_refused(comm):
    irregular = MPI.INT.Create_indexed([2, 1], [1, 5]).Commit()
    with pytest.raises(TypeError, match=r"GPU memory.*2 irregular blocks"):
        comm.Bcast([values(8, RANK), 1, irregular])
    irregular.Free()
    assert comm.stats() == only("gpu", 0)


def test_a_users_kernel_computes_and_communicates(comm):
    scratch, results = zeros(128, "i4"), zeros((5, 128), "i4")
    stream = new_stream()
    with comm.window(128, "i4", device="gpu", signals=2) as win:
        for turn in range(5):
            arrays, peers = (scratch, win.local, results[turn]), map(np.int32, (LEFT, RIGHT))
            numbers = np.int32(1000 * RANK + 7 * turn), *peers, np.uint64(turn + 1)
            launch("relay", stream, win.device_handle(), *arrays, *numbers, threads=128)
        win.wait_signal(RIGHT, 5, signal=1)
    assert same(results, [2 * (1000 * LEFT + 7 * turn + np.arange(128)) for turn in range(5)])


def send_from_kernel(handle, nbytes, peer, offset, signal):
    succeeded, source = values(1, 5), values(16, RANK)
    stream = new_stream()
    numbers = np.uint64(nbytes), np.int32(peer), np.uint64(offset), np.int32(signal)
    launch("send", stream, handle, succeeded, source, *numbers)
    stream.synchronize()
    return bool(host(succeeded)[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((8, RIGHT, 36, 0), f"8 bytes at byte offset 36, .* rank {RIGHT}'s window of 40 bytes"),
        ((44, RIGHT, 0, 0), "44 bytes at byte offset 0"),
        ((8, RIGHT, 2**64 - 4, 0), f"offset {2**64 - 4}"),
        ((4, SIZE, 0, 0), f"named rank {SIZE}, but"),
        ((4, -1, 0, 0), "named rank -1, but"),
        ((4, RIGHT, 0, 1), "named signal 1,"),
        ((4, RIGHT, 0, -1), "named signal -1,"),
    ],
    ids=["end", "size", "wrap", "rank", "negative rank", "signal", "negative signal"],
)
def test_a_kernels_bad_put_moves_nothing(comm, arguments, message):
    with comm.window(10, "i4", device="gpu") as win:
        assert not send_from_kernel(win.device_handle(), *arguments)
        with pytest.raises(sdmacoll.Error, match=message):
            win.quiet()
        comm.Barrier()
        assert not host(win.local).any()


def test_a_handle_is_harmless_after_close(comm):
    with comm.window(10, "i4", device="gpu") as win:
        handle = win.device_handle()
        assert send_from_kernel(handle, 40, RIGHT, 0, 0)
        win.wait_signal(LEFT, 1)
    comm.Barrier()
    with comm.window(10, "i4", device="gpu") as heir:
        assert not send_from_kernel(handle, 36, RIGHT, 4, 0)
        comm.Barrier()
        assert same([win.local, heir.local], [data.values(10, LEFT), np.zeros(10)])


def test_only_a_window_that_kernels_can_use_has_a_handle(comm):
    with comm.window(1) as win, pytest.raises(ValueError, match="host memory"):
        win.device_handle()


def test_memory_that_is_new_to_peers_is_pushed_to(comm):
    set_up_gpu(comm)
    before = this_gpu().heap.total
    count = comm._calls.gpu.longest_short()
    recv = empty(before + 4, "u1", shared=True)[-4 * count * SIZE :].view("i4")
    assert this_gpu().heap.total > before
    comm.Allgather(values(count, RANK), recv)
    assert same(recv, gathered(values, count, SIZE))
    assert comm._calls.routes()["push"] == 1


def test_nothing_grows_over_many_communicators_windows_and_arrays():
    def usage():
        gc.collect()
        WORLD.Barrier()
        new_stream()
        empty(1, shared=True)  # freed blocks are sorted at the next allocation
        new_stream()
        gpu = this_gpu()
        gpu.reclaim()
        empty(1, shared=True)
        counts = simulated_gpu.counters() if simulated_gpu.is_active() else {}
        live = [counts.get(name) for name in ("live_queues", "ipc_mappings")]
        return live, gpu.heap.total, gpu.heap.taken

    def churn(turn):
        comm, stream = connect("gpu"), new_stream()
        win, recv = comm.window(1 << 20, device="gpu"), empty(9000 * SIZE, "i4", shared=True)
        comm.Allgather(values(18_000, RANK, turn)[::2], recv, stream=stream)
        comm.p2p.Sendrecv(values(20_000, RANK), RIGHT, recvbuf=empty(20_000, "i4"))
        win.put_signal(b"", RIGHT)
        win.wait_signal(LEFT, 1)
        stream.synchronize()
        assert same(recv, gathered(values, 18_000, SIZE, turn)[::2])
        if turn % 2:  # the others are just dropped
            win.close()
            comm.Free()
        del comm, win, recv
        return usage()

    churn(0)
    live, total, used = churn(1)
    for turn in range(8):
        after = churn(turn)
    assert after[:2] == (live, total)
    assert after[2] <= used + (64 << 10)  # less than one communicator's
