"""Whole jobs with GPU arrays: `gpu_scenarios.py NAME [ARGUMENT...]` under mpirun."""

import os
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import data, order
from support.arrays import Tensor, block, empty, gathered, own_device, same, values, xp, zeros
from support.gpu import captured, kernel, launch, new_stream
from support.job import report
from support.paths import engine_of, only

import sdmacoll
from sdmacoll._gpu import hardware

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE
COUNT = 20_000


def gather(comm, turn=0, wrap=lambda array: array, **options):
    recv = xp.zeros(COUNT * SIZE, "i4")
    comm.Allgather(wrap(xp.asarray(data.values(COUNT, RANK, turn))), wrap(recv), **options)
    xp.cuda.Device().synchronize()
    assert same(recv, gathered(values, COUNT, SIZE, turn))


def exercise(comm):
    gather(comm)
    gather(comm, 1, stream=new_stream())
    with comm.window(COUNT, "i4", device="gpu") as win:
        source = xp.asarray(data.values(COUNT, RANK, 2))
        win.put_signal(source, RIGHT)
        win.wait_signal(LEFT, 1)
        comm.p2p.Sendrecv(win.local, LEFT, recvbuf=source, source=RIGHT)
        assert same([win.local, source], [data.values(COUNT, rank, 2) for rank in (LEFT, RANK)])
    assert comm.stats() == only("gpu", 5)


def two_communicators():
    if os.environ.get("SIMGPU_DOORBELLS") == "dead":
        hardware.PROOF_SECONDS = 0.5
    warnings.simplefilter("always")
    with sdmacoll.Comm(WORLD) as comm, comm.Dup() as twin:
        exercise(comm)
        gather(twin)
        report(f"engines {engine_of(comm)} {engine_of(twin)}")


def goes_on_behind_a_waiting_kernel(hazard):
    """Rank 0's kernels wait for the others, while its program does what holds up the runtime."""
    priorities = [-1] * 8 if hazard == "priorities" else [0]
    streams = [xp.cuda.Stream(non_blocking=True, priority=priority) for priority in priorities]
    with sdmacoll.Comm(WORLD, timeout=10) as comm, comm.window(COUNT, "i4", device="gpu") as win:
        gather(comm)
        for turn, stream in enumerate(streams):
            total, sent = values(COUNT, RANK, turn), values(COUNT, RANK, turn)
            xp.cuda.Device().synchronize()
            WORLD.Barrier()
            time.sleep(0.1 * bool(RANK))
            comm.Allreduce(MPI.IN_PLACE, total, stream=stream)
            win.put_signal(sent, RIGHT, stream=stream)
            win.wait_signal(LEFT, turn + 1, stream=stream)
            if hazard == "first launch":
                launch("fill", stream, sent, np.int32(7))
            with stream:
                assert same(
                    total.get(), sum(data.values(COUNT, rank, turn) for rank in range(SIZE))
                )
                assert same(win.local.get(), data.values(COUNT, LEFT, turn))
            win.quiet()
        report(f"engine {engine_of(comm)}")


def request_before_an_enqueued_call():
    """The others need rank 0's request to end before they enqueue theirs, and all streams share a
    hardware queue."""
    stream = xp.cuda.Stream(non_blocking=True, priority=-1)
    with sdmacoll.Comm(WORLD, timeout=10) as comm, comm.Dup() as other:
        gather(comm), gather(other)
        starts = [
            lambda array: other.Ibcast(array, 0),
            lambda array: (other.p2p.Irecv if RANK else other.p2p.Isend)(array, 1 - RANK),
        ]
        for turn, start in enumerate(starts):
            array, total = values(COUNT, RANK, turn), values(9, RANK, turn)
            xp.cuda.Device().synchronize()
            time.sleep(0.2 * RANK)
            request = start(array)
            if RANK:
                request.Wait()
            with stream:
                comm.Allreduce(MPI.IN_PLACE, total, stream=stream)
                assert same(total.get(), sum(data.values(9, rank, turn) for rank in range(SIZE)))
                launch("fill", stream, total, np.int32(7))
            request.Wait()
            assert same(array, data.values(COUNT, 0, turn))
    report("finished")


def fails_with_grants_out():
    """Rank 2 disagrees, and comes last. Rank 0 must not have begun to write to rank 1 by then."""
    comm, stream = sdmacoll.Comm(WORLD, timeout=10), new_stream()
    array = zeros(COUNT, "i4", shared=True)
    comm.Bcast(array)
    array[:] = values(COUNT, RANK)
    xp.cuda.Device().synchronize()
    time.sleep(0.3 * (RANK == 2))
    with pytest.raises((sdmacoll.MismatchError, sdmacoll.PeerLostError)):
        comm.Bcast(array[: -1 if RANK == 2 else None], stream=stream), comm.Free()
    stream.synchronize()
    WORLD.Barrier()
    assert same(array, data.values(COUNT, RANK))
    report("untouched")


def smoke():
    """Short and long calls of each kind of schedule."""
    machines, calls = order.machines_of(WORLD), 0
    with sdmacoll.Comm(WORLD, timeout=100) as comm:
        for turn, (count, shared) in enumerate([(3, False), (COUNT, False), (COUNT, True)]):
            inputs = [order.operands(count, "f4", rank + turn) for rank in range(SIZE)]
            total, whole = zeros(count, "f4", shared), zeros(count * SIZE, "i4", shared)
            comm.Iallreduce(xp.asarray(inputs[RANK]), total).Wait()
            assert same(total, order.reduced("SUM", inputs, machines))
            comm.Allgather(values(count, RANK, turn), whole)
            assert same(whole, gathered(values, count, SIZE, turn))
            comm.Alltoall(values(count * SIZE, RANK, turn), whole)
            own = slice(RANK * count, (RANK + 1) * count)
            blocks = [data.values(count * SIZE, rank, turn)[own] for rank in range(SIZE)]
            assert same(whole, np.concatenate(blocks))
            comm.Bcast(whole := values(count, RANK, turn), SIZE - 1)
            assert same(whole, data.values(count, SIZE - 1, turn))
            calls += 4
        assert comm._connected().calls.by_gpu == calls
        report(f"engine {engine_of(comm)}")


def refused():
    """What cannot be set up is an error on every rank, and the communicator is still of use."""
    with sdmacoll.Comm(WORLD) as comm:
        with pytest.raises(sdmacoll.Error) as caught:
            gather(comm)
        ranks = np.zeros(SIZE, "i4")
        comm.Allgather(np.int32(RANK), ranks)
        assert same(ranks, range(SIZE))
    with sdmacoll.Comm(WORLD, transport="shm") as comm:
        gather(comm)
    report(f"{caught.type.__name__}: {caught.value}")


def one_gpu():
    xp.cuda.Device(0).use()
    with sdmacoll.Comm(WORLD) as comm:
        exercise(comm)
        with xp.cuda.Device(1):
            elsewhere = xp.zeros(3)
            with pytest.raises(ValueError, match=r"device is on GPU 1, but .* from GPU 0"):
                sdmacoll.empty(3, device="gpu")
        for call in (comm.Bcast, comm.Ibcast, comm.p2p.Recv):
            with pytest.raises(ValueError, match=r"buf is on GPU 1, but .* from GPU 0"):
                call(elsewhere)
        buffer = xp.asarray(data.values(9, RANK))
        with xp.cuda.Device(1):
            comm.Bcast(buffer)
            assert xp.cuda.Device().id == 1
        assert same(buffer, data.values(9, 0))
        report(f"engine {engine_of(comm)}")


def crossed_orders():
    """Nonblocking calls, and then blocking ones from two threads."""
    comms = [sdmacoll.Comm(WORLD) for _ in range(2)]
    for comm in comms:
        gather(comm)
    for turn in range(4):
        recvs = zeros((2, COUNT * SIZE), "i4", shared=turn % 2)
        requests = [
            comms[index].Iallgather(values(COUNT, RANK, turn + index), recvs[index])
            for index in ((0, 1), (1, 0))[RANK % 2]
        ]
        MPI.Request.Waitall(requests)
        assert same(recvs, [gathered(values, COUNT, SIZE, turn + index) for index in (0, 1)])

    def work(index):
        with own_device():
            for turn in range(10):
                recv = zeros(9 * SIZE, "i4")
                together.wait()
                comms[index].Allgather(values(9, RANK, turn + index), recv)
                assert same(recv, gathered(values, 9, SIZE, turn + index))

    together = threading.Barrier(2, timeout=30)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))
    report("finished")


def without_cupy():
    """The arrays still come from CuPy, but nothing can import it or tell that they do."""
    sys.modules.update({name: None for name in sys.modules if name.split(".")[0] == "cupy"})
    with sdmacoll.Comm(WORLD) as comm:
        gather(comm, wrap=Tensor)
        gather(comm, 1, wrap=Tensor, stream=0)
        recv = zeros(2 * COUNT, "i4")[::2]
        comm.p2p.Sendrecv(Tensor(values(COUNT, RANK)), RIGHT, recvbuf=Tensor(recv))
        assert same(recv, data.values(COUNT, LEFT))
        with pytest.raises(ImportError, match=r"sdmacoll\[(rocm|cuda)\]"):
            sdmacoll.empty(1, device="gpu")
        assert comm.stats() == only("gpu", 4)
    report("finished")


def with_the_real_cupy():
    """None of CuPy's own kernels can run, so arrays are only copied whole."""
    assert xp._core.core.__file__.endswith(".so")
    with sdmacoll.Comm(WORLD, timeout=30) as comm:
        exercise(comm)
        for turn, stream in enumerate([new_stream(), xp.cuda.Stream(), xp.cuda.Stream.null]):
            with stream:
                places = set()
                for layer in range(4):
                    whole = empty(COUNT * SIZE, "i4", shared=turn % 2)
                    comm.Allgather(values(COUNT, RANK, layer), whole, stream=stream)
                    assert same(whole, gathered(values, COUNT, SIZE, layer))
                    places.add(whole.data.ptr)
                    del whole
                assert len(places) <= 2
        matrix, columns = values(2 * COUNT, RANK).reshape(-1, 2), zeros((SIZE, COUNT, 2), "i4")
        comm.Iallgather(matrix[:, 1], columns[..., 0]).Wait()
        blocks = [data.values(2 * COUNT, rank)[1::2] for rank in range(SIZE)]
        assert same(columns.get(), np.stack([blocks, np.zeros_like(blocks)], axis=-1))
        total, stream = zeros(COUNT, "f4"), new_stream()
        graph = captured(stream, lambda: comm.Allreduce(MPI.IN_PLACE, total, stream=stream))
        for turn in range(2):
            inputs = [order.operands(COUNT, "f4", rank, turn) for rank in range(SIZE)]
            total.set(inputs[RANK], stream)
            graph.launch(stream)
            assert same(total.get(stream), order.reduced("SUM", inputs, order.machines_of(WORLD)))
        assert comm.stats() == only("gpu", 19)
        report(f"engine {engine_of(comm)}")


def one_rank_goes(how):
    """The others are waiting for it in every way at once."""
    comms = [sdmacoll.Comm(WORLD) for _ in range(3)]
    windows = [comms[0].window(1, "i4", device="gpu") for _ in range(2)]
    for comm in comms:
        gather(comm)
    kernel("receive")
    streams, buffer = [new_stream() for _ in range(4)], values(COUNT, RANK)
    graph = captured(streams[0], lambda: comms[0].Barrier(stream=streams[0]))
    if RANK != 1:
        graph.launch(streams[0])
        comms[1].Barrier(stream=streams[1])
        windows[0].wait_signal(1, 1, stream=streams[2])
        launch("receive", streams[3], windows[1].device_handle(), windows[1].local, np.int32(1))
    WORLD.Barrier()
    if RANK == 1:
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise KeyError("no such sample") if how == "raise" else SystemExit(0)
    xp.cuda.Device().synchronize()
    calls = [comms[0].Barrier, comms[1].Barrier, *(win.quiet for win in windows)]
    for call in [*calls, lambda: comms[2].Bcast(buffer, 1)]:
        with pytest.raises(sdmacoll.PeerLostError) as caught:
            call()
        report(f"PeerLostError: {caught.value}")
    if how == "kill":
        os._exit(1)  # MPI_Finalize would wait for the dead
    sys.exit(1)


def huge_sizes():
    """Only the ends and the middle of each array hold data. The first one's end spans 2**31."""

    def marked(nbytes, rank):
        array = zeros(nbytes, "uint8")
        for turn, part in enumerate(parts(nbytes)):
            array[part] = block(5000, rank, turn)
        return array

    def parts(nbytes):
        return [slice(start, start + 5000) for start in (0, nbytes // 2 - 2500, nbytes - 5000)]

    def is_from(array, rank):
        expected = (block(5000, rank, turn) for turn in range(3))
        return all(map(same, (array[part] for part in parts(len(array))), expected))

    os.environ["SDMACOLL_GPU_STAGING"], peer = "16M", 1 - RANK
    with sdmacoll.Comm(WORLD) as comm:
        buffer = marked(2**31 + 8, RANK)
        comm.Bcast(buffer, root=1)
        assert is_from(buffer, 1)
        send, buffer = marked(64 << 20, RANK), zeros(64 << 20, "uint8")
        request = comm.p2p.Isend(send, peer)
        comm.p2p.Recv(buffer, peer)
        request.Wait()
        assert is_from(buffer, peer)
        with comm.window((256 << 20) + 1, "uint8", device="gpu") as win:
            win.put_signal(marked(len(win.local), RANK), peer)
            win.wait_signal(peer, 1)
            assert is_from(win.local, peer)
        assert comm.stats() == only("gpu", 4)
    report("exact")


def untidy_exit(how):
    """Work is pending: some that can end, and a kernel that never could."""
    global kept
    comm = sdmacoll.Comm(WORLD)
    gather(comm)
    win, recv = comm.window(9, "i4", device="gpu"), zeros(COUNT * SIZE, "i4")
    send, stream = values(COUNT, RANK), new_stream()
    kernel("receive")
    kept = comm, win, comm.p2p.Irecv(values(COUNT, RANK), LEFT)
    comm.Allgather(send, recv, stream=stream)
    launch("receive", stream, win.device_handle(), win.local, np.int32(RANK))
    if how == "finalize":
        MPI.Finalize()
        stream.synchronize()
        assert same(recv, gathered(values, COUNT, SIZE))
        with pytest.raises(sdmacoll.Error, match=r"called MPI\.Finalize"):
            comm.Bcast(recv)
        win.close()
        comm.Free()
    report("leaving")


def forks():
    comm = sdmacoll.Comm(WORLD)
    gather(comm)
    win, array = comm.window(9, "i4", device="gpu"), zeros(9, "i4", shared=True)
    win.device_handle()
    warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
    if (child := os.fork()) == 0:
        refusals = 0
        for call in (lambda: comm.Bcast(array), win.quiet, lambda: comm.p2p.Send(array, 0)):
            try:
                call()
            except sdmacoll.Error as error:
                refusals += "forked child" in str(error)
        win.close()
        comm.Free()
        os._exit(refusals)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    gather(comm, 1)
    win.put_signal(values(9, RANK), RIGHT)
    win.wait_signal(LEFT, 1)
    assert same(win.local, data.values(9, LEFT))
    report("unharmed")


globals()[sys.argv[1]](*sys.argv[2:])
