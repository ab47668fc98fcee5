"""Ranks that miss a set-up or exit, and tight machines: `absences.py NAME [ARGUMENT...]`."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI

import sdmacoll
from sdmacoll._api import queues
from sdmacoll._base.abort import abort
from sdmacoll._base.mpi_bootstrap import MpiBootstrap

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.data import block, gathered
from support.job import report

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size


def report_loss(call):
    with pytest.raises(sdmacoll.PeerLostError) as caught:
        call()
    report(caught.value)


def goes_in_set_up(what, how):
    """Rank 1 goes between two steps of it."""

    def go(*_):
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise KeyboardInterrupt

    comm = sdmacoll.Comm(WORLD)
    call = {"Split": comm.Split, "window": lambda: comm.window(5)}[what]
    if RANK == 1:
        step = {"Split": (queues, "_share"), "window": (MpiBootstrap, "share")}[what]
        with mock.patch.object(*step, go), pytest.raises(KeyboardInterrupt):
            call()
    else:
        report_loss(call)
    with pytest.raises(sdmacoll.Error, match="failed earlier"):
        comm.Barrier()
    comm.Free()
    report("refused and freed")
    if how == "kill":
        os._exit(1)  # MPI_Finalize would wait for the dead
    WORLD.Barrier()


def comes_after_a_timeout():
    """The communicator stays usable, for another try too."""
    if RANK == 0:
        WORLD.recv(source=1)
        with pytest.raises(sdmacoll.TimeoutError) as caught:
            sdmacoll.Comm(WORLD)
        report(caught.value)
    else:
        with pytest.raises(sdmacoll.TimeoutError, match="join it"):
            sdmacoll.Comm(WORLD, timeout=0.3)
        WORLD.send("timed out", 0)
    assert WORLD.allgather(RANK) == [0, 1]
    report(f"made another of {sdmacoll.Comm(WORLD).allreduce(1)}")


def misses_a_groups_set_up(constructor):
    comm, group = sdmacoll.Comm(WORLD), WORLD.group.Incl([0, 2])
    if RANK == 2:
        raise KeyError("no such sample")
    if RANK == 0:
        report_loss(lambda: getattr(comm, constructor)(group))
        abort(3)


def exits_with_an_error():
    """A caught SystemExit is no exit. The one that counts ends a function that holds a Comm."""
    global kept
    kept, comm = sdmacoll.Comm(WORLD), sdmacoll.Comm(WORLD)
    with suppress(SystemExit):
        sys.exit(2)
    comm.Barrier()
    if RANK == 1:
        sys.exit(3)
    for each in (comm, kept):
        report_loss(lambda: each.p2p.Recv(np.empty(1)))  # noqa: B023
    report_loss(lambda: sdmacoll.Comm(WORLD))


def exits_in_good_order(how):
    """The receive waits on for the rank that stays, but a second Comm needs them all."""
    comm, received = sdmacoll.Comm(WORLD), np.zeros(9, np.uint8)
    if RANK == 1:
        if how == "finalize":
            MPI.Finalize()
        try:
            sys.exit(2)
        except SystemExit:  # which lives on as the context of the one that counts
            sys.exit(0)
    if RANK == 0:
        request = comm.p2p.Irecv(received)
    report_loss(lambda: sdmacoll.Comm(WORLD))
    if RANK == 2:
        comm.p2p.Send(block(9, 2), 0)
    else:
        request.Wait()
        report(f"received {np.array_equal(received, block(9, 2))}")


def small_dev_shm():
    assert socket.gethostname() == "host1"  # whose mounts are its own
    if RANK == 0:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", "/dev/shm"], check=True)
    WORLD.Barrier()
    nbytes = 4 << 20
    for transport in ("shm", "sdma"):
        with sdmacoll.Comm(WORLD, transport=transport) as comm, comm.window(nbytes, "u1") as win:
            recv = sdmacoll.empty(nbytes * SIZE, np.uint8)
            win.local[:] = block(nbytes, RANK)
            comm.Allgather(win.local, recv)
            assert np.array_equal(recv, gathered(block, nbytes, SIZE))
            report(f"{comm.stats()[transport]} by {transport} in {shm_bytes()}")


def shm_bytes():
    usage = os.statvfs("/dev/shm")
    return usage.f_blocks * usage.f_frsize


def oversubscribed():
    """In CPU time, which other jobs do not inflate. Spinning would cost a time slice a call."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    comm, recv = sdmacoll.Comm(WORLD), np.zeros(8 * SIZE, np.uint8)
    comm.Barrier()
    start = time.process_time()
    for turn in range(500):
        comm.Allgather(block(8, RANK, turn), recv)
        assert np.array_equal(recv, gathered(block, 8, SIZE, turn))
    middle = time.process_time()
    time.sleep(2 * (RANK == 3))
    comm.Barrier()
    report(f"calls {middle - start:.3f} wait {time.process_time() - middle:.3f}")


def crossing_sends():
    comm, send = sdmacoll.Comm(WORLD), block(64 << 20, RANK)
    recv, request = np.empty_like(send), comm.p2p.Isend(send, 1 - RANK)
    comm.p2p.Recv(recv, 1 - RANK)
    request.Wait()
    assert np.array_equal(recv, block(64 << 20, 1 - RANK))
    report(comm.stats())


def one_constructs_badly():
    comm = sdmacoll.Comm(WORLD)
    try:
        comm.Split_type("shared" if RANK == 1 else MPI.COMM_TYPE_SHARED)
    except TypeError:
        time.sleep(30)  # until rank 0 ends the job
    except sdmacoll.PeerLostError as error:
        report(error)
        raise


globals()[sys.argv[1]](*sys.argv[2:])
