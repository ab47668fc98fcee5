"""Requests and messages beside null requests, shared views, interrupts and ranks that leave."""

import contextlib
import signal
import time

import numpy as np
import pytest
from mpi4py import MPI
from support.arrays import same, values, zeros
from support.paths import connect

import sdmacoll
from sdmacoll._core.call import buffers

pytestmark = [pytest.mark.mpi, pytest.mark.any_route]

WORLD = MPI.COMM_WORLD
LEFT, RIGHT = (WORLD.rank - 1) % WORLD.size, (WORLD.rank + 1) % WORLD.size

pair = pytest.mark.mpi(min_size=2)


def interrupt_soon():
    def interrupt(*_):
        signal.signal(signal.SIGALRM, previous)
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.1)


@pair
def test_waitall_takes_null_requests_beside_pending_ones(comm):
    recv, statuses = zeros(3, "int32"), []
    time.sleep(0.02 * (comm.rank == 0))
    requests = [comm.p2p.Isend(values(3, comm.rank), RIGHT), MPI.REQUEST_NULL]
    requests += [comm.p2p.Irecv(recv), comm.Ibarrier()]
    MPI.Request.Waitany(requests[:2])
    MPI.Request.Waitall(requests, statuses)
    assert same(recv, values(3, LEFT))
    assert statuses[2].source == LEFT


@pytest.mark.host_memory
def test_requests_may_receive_into_parts_of_one_strided_view(comm):
    column = np.zeros((8 + 2 * comm.size, 2), "int32")[:, 1]
    requests = [comm.p2p.Irecv([column, (4, 4 * tag), MPI.INT], LEFT, tag) for tag in (0, 1)]
    for turn in (0, 1):
        places = [1] * comm.size, [8 + 2 * rank + turn for rank in range(comm.size)]
        requests.append(comm.Iallgatherv(values(1, comm.rank, turn), [column, places]))
    comm.Barrier()
    requests += [comm.p2p.Isend(values(4, comm.rank, tag), RIGHT, tag) for tag in (0, 1)]
    MPI.Request.Waitall(requests)
    gathered = [values(1, rank, turn) for rank in range(comm.size) for turn in (0, 1)]
    assert list(column) == list(np.concatenate([values(4, LEFT), values(4, LEFT, 1), *gathered]))


@pytest.mark.gpu
def test_on_the_gpu_such_a_request_is_refused(comm):
    column = zeros((8, 2), "int32")[:, 1]
    with pytest.raises(ValueError, match="pass a slice of the view instead"):
        comm.p2p.Irecv([column, (4, 4), MPI.INT], LEFT)


@pytest.mark.host_memory
def test_an_interrupt_while_unpacking_loses_nothing(path, monkeypatch):
    def copy(*arguments, real=buffers.copy_changes):
        if not interrupts:
            interrupts.append(KeyboardInterrupt())
            raise interrupts[0]
        real(*arguments)

    interrupts = []
    recv, odd = np.zeros(16, "int32")[::2], MPI.INT32_T.Create_vector(4, 1, 2).Commit()
    with connect(path) as comm:
        comm.p2p.Send(values(4, comm.rank), comm.rank)
        monkeypatch.setattr(buffers, "copy_changes", copy)
        with contextlib.suppress(KeyboardInterrupt):  # the completion thread may get there first
            comm.p2p.Irecv([recv, 1, odd]).Wait()
    odd.Free()
    assert interrupts
    assert list(recv[::2]) == list(values(4, comm.rank))


@pytest.mark.parametrize("blocking", [True, False])
def test_an_interrupted_receive_can_be_made_again(comm, blocking):
    column = zeros((3, 2), "int32")[:, 0]
    request = None if blocking else comm.p2p.Irecv(column, LEFT)
    interrupt_soon()
    with pytest.raises(KeyboardInterrupt):
        comm.p2p.Recv(column, LEFT) if blocking else request.Wait()
    comm.Barrier()
    send = comm.p2p.Isend(values(3, comm.rank), RIGHT)
    comm.p2p.Recv(column, LEFT) if blocking else request.Wait()
    send.Wait()
    comm.Ibarrier().Wait()
    assert same(column, values(3, LEFT))


@pair
def test_a_receive_can_be_cancelled_after_its_senders_have_left(path):
    with connect(path) as comm:
        request, status = comm.p2p.Irecv(zeros(1)) if comm.rank == 0 else None, MPI.Status()
        if request:
            time.sleep(0.3)  # for the progress thread to find that they have
            request.Cancel()
            request.Wait(status)
            assert status.Is_cancelled()


@pair
def test_a_pending_receive_does_not_hide_that_its_rank_has_left(path):
    with connect(path) as comm:
        if comm.rank == 1:
            request = comm.p2p.Irecv(zeros(1), 0)
            comm.Free()
        if comm.rank == 0:
            with pytest.raises(sdmacoll.PeerLostError, match=r"rank 1 .* freed"):
                comm.p2p.Recv(zeros(1), 1)
            comm.p2p.Send(zeros(1), 1)
        if comm.rank == 1:
            request.Wait()
        WORLD.Barrier()


@pair
@pytest.mark.host_memory
def test_a_loop_around_iprobe_hears_of_a_failure(path):
    def probe_for_ever():
        while True:
            assert not comm.p2p.Iprobe(1)

    with connect(path) as comm:
        if comm.rank == 1:
            comm.__exit__(KeyError, KeyError("oops"), None)
        if comm.rank == 0:
            with pytest.raises(sdmacoll.PeerLostError, match=r"a probe .*rank 1 .*oops"):
                probe_for_ever()
        WORLD.Barrier()
