"""Nonblocking calls: their requests, the background threads, and use from several threads."""

import ctypes
import gc
import mmap
import tempfile
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI
from support import data
from support.arrays import (
    block,
    empty,
    gathered,
    same,
    sized,
    values,
    xp,
    zeros,
)
from support.paths import connect, only, set_up_gpu

import sdmacoll

pytestmark = pytest.mark.mpi

WORLD = MPI.COMM_WORLD
LEFT, RIGHT = (WORLD.rank - 1) % WORLD.size, (WORLD.rank + 1) % WORLD.size
LARGE = 300_000

pair = pytest.mark.mpi(min_size=2)


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def each(method):
    return lambda requests: [until(getattr(request, method)) for request in reversed(requests)]


def while_active(complete):
    def finish(requests):
        while any(requests):
            complete(requests)

    return finish


WAYS_TO_FINISH = {
    "Wait": each("Wait"),
    "Test": each("Test"),
    "wait": lambda requests: [request.wait() for request in requests],
    "Waitall": MPI.Request.Waitall,
    "waitall": MPI.Request.waitall,
    "Testall": lambda requests: until(lambda: MPI.Request.Testall(requests)),
    "Waitany": while_active(MPI.Request.Waitany),
    "Waitsome": while_active(MPI.Request.Waitsome),
}


@pytest.mark.parametrize("way", WAYS_TO_FINISH)
@pytest.mark.parametrize("nbytes", [8, sized(LARGE, 70_000)])
def test_ours_and_mpis_finish_together(comm, path, way, nbytes):
    size, counts = comm.size, [nbytes // (rank + 1) for rank in range(comm.size)]
    strided = zeros((nbytes * size, 2), np.uint8)
    uneven = zeros(sum(counts), np.uint8, shared=True)
    spread, ours = block(nbytes, comm.rank, 2), zeros(nbytes, np.uint8)
    theirs = np.zeros(nbytes, np.uint8)
    requests = [
        comm.p2p.Irecv(ours, LEFT),
        comm.Iallgather(block(nbytes, comm.rank), strided[:, 1]),
        comm.Irecv(theirs, LEFT),
        comm.Ibarrier(),
        comm.Iallgatherv(block(counts[comm.rank], comm.rank, 1), [uneven, counts]),
        comm.Isend(data.block(nbytes, comm.rank, 4), RIGHT),
        comm.Ibcast(spread, root=size - 1),
        comm.p2p.Isend(block(nbytes, comm.rank, 3), RIGHT),
    ]
    assert all(isinstance(request, MPI.Request) for request in requests)
    WAYS_TO_FINISH[way](requests)
    assert requests == [MPI.REQUEST_NULL] * 8
    assert same(strided[:, 1], gathered(block, nbytes, size))
    assert same(uneven, np.concatenate([data.block(counts[r], r, 1) for r in range(size)]))
    assert same(spread, block(nbytes, size - 1, 2))
    assert same([ours, theirs], [block(nbytes, LEFT, 3), block(nbytes, LEFT, 4)])
    assert comm.stats() == only(path, 5, barriers=1)
    assert all(request.Wait() and request.Test() for request in requests)


@pytest.mark.parametrize("by_mpi", [False, True])
@pytest.mark.parametrize("pause", [0, 0.02], ids=["at once", "after the completion thread"])
@pytest.mark.any_route
def test_statuses(comm, by_mpi, pause):
    requests = [comm.p2p.Irecv(empty(9)), comm.p2p.Isend(xp.ones(5), RIGHT, 12)]
    time.sleep(pause)
    statuses = [MPI.Status(), MPI.Status()]
    if by_mpi:
        MPI.Request.Waitall(requests, statuses)
    else:
        assert list(map(type(requests[0]).Wait, requests, statuses)) == [True, True]
    found = statuses[0]
    assert (found.source, found.tag, found.Get_count(MPI.DOUBLE)) == (LEFT, 12, 5)


def test_more_calls_than_header_slots_mixed_with_blocking_ones_on_two_communicators(comm):
    sizes = [(4, 5000, 70_000)[turn % 3] for turn in range(40)]
    buffers = [block(nbytes, comm.rank, turn) for turn, nbytes in enumerate(sizes)]
    with comm.Dup() as other:
        requests = []
        for turn, buffer in enumerate(buffers):
            chosen = other if turn % 4 == 0 else comm
            if turn == 31:
                chosen.Bcast(buffer, turn % comm.size)
                assert comm.allreduce(1) == comm.size
            else:
                requests.append(chosen.Ibcast(buffer, turn % comm.size))
        for request in requests[:: 1 if comm.rank % 2 else -1]:
            request.Wait()
    for turn, buffer in enumerate(buffers):
        assert same(buffer, block(sizes[turn], turn % comm.size, turn)), turn


@pair
def test_a_barrier_is_not_passed_early(comm):
    request = comm.Ibarrier() if comm.rank else None
    if request:
        time.sleep(0.02)
        assert not request.Test()
        assert not MPI.Request.Testall([request])
    WORLD.Barrier()
    (request or comm.Ibarrier()).Wait()


def page_that_all_ranks_map():
    """Test hosts have the same files."""
    with tempfile.NamedTemporaryFile() as own, open(WORLD.bcast(own.name), "r+b") as file:
        file.truncate(mmap.PAGESIZE)
        WORLD.Barrier()
        return (ctypes.c_char * mmap.PAGESIZE).from_buffer(mmap.mmap(file.fileno(), 0))


@pair
def test_data_moves_while_the_caller_holds_the_gil(path):
    """Rank 0 keeps the GIL and waits on a semaphore, which rank 1 posts once its calls are done."""
    nbytes, libc = 1 << 20, ctypes.PyDLL(None)
    with connect(path) as comm:
        set_up_gpu(comm)
        semaphore = page_that_all_ranks_map()
        if comm.rank == 0:
            libc.sem_init(semaphore, 1, 0)
        recv, message = zeros(nbytes * comm.size, np.uint8), zeros(nbytes, np.uint8)
        WORLD.Barrier()
        time.sleep(0.05 * (comm.rank != 0))
        requests = [
            comm.Iallgather(block(nbytes, comm.rank), recv),
            comm.p2p.Irecv(message, LEFT),
            comm.p2p.Isend(block(nbytes, comm.rank), RIGHT),
        ]
        if comm.rank == 0:
            assert libc.sem_wait(semaphore) == 0
        WAYS_TO_FINISH["Wait"](requests)
        if comm.rank == 1:
            libc.sem_post(semaphore)
        assert same(recv, gathered(block, nbytes, comm.size))
        assert same(message, block(nbytes, LEFT))
        WORLD.Barrier()


def test_a_request_keeps_its_buffers_alive_and_no_longer(comm):
    send, recv = block(LARGE, comm.rank), zeros(LARGE, np.uint8)
    watched = weakref.ref(send)
    request = comm.p2p.Isend(send, RIGHT)
    del send
    gc.collect()
    comm.p2p.Recv(recv, LEFT)
    request.Wait()
    assert same(recv, block(LARGE, LEFT))
    assert watched() is None


@pytest.mark.parametrize("let_go", [lambda request: None, lambda request: request.Free()])
def test_a_request_that_is_let_go_still_happens(comm, let_go):
    let_go(comm.p2p.Isend(block(2 * LARGE, comm.rank)[::2], RIGHT))
    gc.collect()
    comm.Barrier()
    recv = zeros(LARGE, np.uint8)
    comm.p2p.Recv(recv, LEFT)
    assert same(recv, block(2 * LARGE, LEFT)[::2])


@pytest.mark.parametrize("by_mpi", [False, True])
@pytest.mark.any_route
def test_a_cancelled_receive_takes_no_message(comm, by_mpi):
    recv, status = zeros(3, "int32"), MPI.Status()
    request = comm.p2p.Irecv(recv)
    kind = MPI.Request if by_mpi else type(request)
    kind.Cancel(request)
    kind.Wait(request, status)
    assert status.Is_cancelled()
    comm.Barrier()
    comm.p2p.Sendrecv(values(3, comm.rank), RIGHT, recvbuf=recv, status=status)
    assert same(recv, values(3, LEFT))
    assert not status.Is_cancelled()


def test_requests_outlive_free(path):
    recv, message = zeros(LARGE * WORLD.size, np.uint8), zeros(LARGE, np.uint8)
    comm = connect(path)
    set_up_gpu(comm)
    if comm.rank != 0:
        WORLD.recv(source=0)
    requests = [comm.Iallgather(block(LARGE, comm.rank), recv), comm.p2p.Irecv(message, LEFT)]
    requests.append(comm.p2p.Isend(block(LARGE, comm.rank), RIGHT))
    comm.Free()
    for call in (comm.Ibarrier, comm.Barrier, comm.p2p.Iprobe):
        with pytest.raises(sdmacoll.Error, match="closed"):
            call()
    for rank in range(1, WORLD.size * (WORLD.rank == 0)):
        WORLD.send("go", rank)
    MPI.Request.Waitall(requests)
    assert same(recv, gathered(block, LARGE, WORLD.size))
    assert same(message, block(LARGE, LEFT))
    assert comm._connected().queues.collectives.team.segment is None


@pair
@pytest.mark.parametrize("way", ["Wait", "Test", "Waitall"])
@pytest.mark.any_route
def test_an_error_in_the_background_reaches_the_caller(path, way, caplog):
    with connect(path) as comm:
        set_up_gpu(comm)
        count = 4 + (comm.rank == 1)
        first = comm.Iallgather(values(count, 0), zeros(count * comm.size, "int32"))
        time.sleep(0.03)
        with pytest.raises(MPI.Exception) as caught:
            WAYS_TO_FINISH[way]([first])
        if way == "Waitall":
            assert "MismatchError: " in caplog.text
            assert f"ranks disagree on call {sized(1, 4)}" in caplog.text
        else:
            assert type(caught.value) is sdmacoll.MismatchError
            assert f"ranks disagree on call {sized(1, 4)}" in str(caught.value)
            assert not caplog.text
        with pytest.raises(sdmacoll.MismatchError, match="failed earlier"):
            comm.Ibarrier()
        WORLD.Barrier()


@pair
@pytest.mark.host_memory
@pytest.mark.any_route
def test_mpis_wait_ends_on_a_timeout_or_a_lost_peer(path, caplog):
    with connect(path, timeout=1 if WORLD.rank == 0 else None) as comm:
        if comm.rank == 0:
            first, second, receive = comm.Ibarrier(), comm.Ibarrier(), comm.p2p.Irecv(None, 1)
            with pytest.raises(MPI.Exception):
                MPI.Request.Wait(first)
            assert "timed out after 1 s: call 1 (Barrier) on rank 0 is waiting for" in caplog.text
            with pytest.raises(sdmacoll.TimeoutError, match="failed earlier"):
                second.Wait()
            assert not receive.Test()  # a receive may wait for as long as nobody waits for it
        WORLD.Barrier()
        if comm.rank == 0:
            with pytest.raises(MPI.Exception):
                MPI.Request.Wait(receive)
            assert "which freed the communicator" in caplog.text


def test_a_collective_cannot_be_cancelled(path):
    with connect(path) as comm:
        request = comm.Ibarrier()
        with pytest.raises(sdmacoll.Error, match="cannot be cancelled"):
            request.Cancel()
        request.Wait()


def test_before_set_up_they_go_to_mpi(comm):
    later, request = comm.Idup()
    request.Wait()
    recv = zeros((comm.size, 2), "int32")
    later.Iallgather(values(1, comm.rank), recv[:, 0]).Wait()
    assert same(recv[:, 0], gathered(values, 1, comm.size))
    assert later.stats() == only("mpi", 1)
    later.Free()


def context_switches():
    """Of our background threads."""
    ours = [thread for thread in threading.enumerate() if thread.name.startswith("sdmacoll-")]
    assert {"sdmacoll-progress", "sdmacoll-completion"} <= {thread.name for thread in ours}
    texts = [Path(f"/proc/self/task/{thread.native_id}/status").read_text() for thread in ours]
    return sum(int(line.split()[1]) for t in texts for line in t.splitlines() if "ctxt" in line)


@pytest.mark.host_memory
@pytest.mark.any_route
def test_the_threads_sleep_when_idle(path):
    def stay_asleep():
        before = context_switches()
        time.sleep(0.1)
        return context_switches() == before

    with connect(path) as comm:
        comm.Ibarrier().Wait()
        until(stay_asleep)
        assert comm.stats() == only(path, 1)


def test_each_thread_with_its_own_communicator(comm):
    def work(number, own):
        for turn in range(sized(25, 6)):
            nbytes = (16, 80_000)[turn % 2]
            recv, message = zeros(nbytes * comm.size, np.uint8), zeros(nbytes, np.uint8)
            requests = [own.p2p.Irecv(message, LEFT)]
            requests.append(own.Iallgather(block(nbytes, comm.rank, number + turn), recv))
            own.p2p.Send(block(nbytes, comm.rank, number * turn), RIGHT)
            own.Barrier()
            WAYS_TO_FINISH["Waitall" if turn % 3 else "Wait"](requests)
            assert same(recv, gathered(block, nbytes, comm.size, number + turn))
            assert same(message, block(nbytes, LEFT, number * turn))

    comms = [comm.Dup() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3), comms))
    for own in comms:
        own.Free()


def test_threads_may_share_p2p(comm):
    def work(tag):
        for turn in range(sized(30, 9)):
            nbytes = (8, 5000, LARGE)[(tag + turn) % 3]
            recv = zeros(nbytes, np.uint8)
            comm.p2p.Sendrecv(
                block(nbytes, comm.rank, tag * 99 + turn), RIGHT, tag, recv, LEFT, tag
            )
            assert same(recv, block(nbytes, LEFT, tag * 99 + turn))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


@pytest.mark.host_memory
def test_reductions_that_go_to_mpi_leave_nothing_behind_after_waitall(path):
    pairs = np.zeros(1, [("value", "i4"), ("rank", "i4")])
    with connect(path) as comm:
        for turn in range(300):
            pairs[0] = (comm.rank + turn) % comm.size, comm.rank
            MPI.Request.Waitall([comm.Iallreduce(MPI.IN_PLACE, [pairs, MPI.TWOINT], MPI.MAXLOC)])
            assert pairs["rank"] == (comm.size - 1 - turn) % comm.size
        deadline = time.monotonic() + 10
        while sum(type(it).__name__ == "CollectiveTask" for it in gc.get_objects()) > 20:
            assert time.monotonic() < deadline
            gc.collect()
