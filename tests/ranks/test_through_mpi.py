"""Failures on a communicator that leaves everything to MPI, where they differ from the others'."""

import gc
import os
import socket
import weakref
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI
from support.data import values
from support.paths import PATHS, configured, connect

import sdmacoll
from sdmacoll._core.fallback import agreement, notices
from sdmacoll._core.fallback.collectives import MpiCollectives

pytestmark = [
    pytest.mark.mpi(min_size=2),
    pytest.mark.host_memory,
    pytest.mark.parametrize("path", [path for path in PATHS if path == "mpi"]),
]

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size


def test_a_timeout_names_its_call_and_reaches_the_peers(path):
    name = "rank 0 (pid {} on {})".format(*WORLD.bcast((os.getpid(), socket.gethostname())))
    with connect(path, timeout=2 if RANK == 0 else None) as comm:
        comm.Barrier()
        if RANK == 0:
            with pytest.raises(sdmacoll.TimeoutError, match=r"call 2 \(Bcast of 12 bytes .* MPI"):
                comm.Bcast(values(3, 0))
        WORLD.Barrier()
        if RANK:
            with pytest.raises(sdmacoll.PeerLostError, match="gave up with Timeout") as caught:
                comm.Bcast(values(3, RANK))
            assert name in str(caught.value)
        WORLD.Barrier()


@pytest.mark.parametrize("name", ["Allreduce", "Allgatherv"], ids=["check", "data"])
def test_what_mpi_may_still_write_to_outlives_an_interrupted_call(path, name, monkeypatch):
    def start(self, called, arguments):
        request = real_start(self, called, arguments)
        if called != name:
            return request
        request.Wait()
        targets.append(weakref.ref(arguments[1] if name == "Allreduce" else arguments[1][0]))
        return mock.Mock(Test=mock.Mock(side_effect=KeyboardInterrupt))

    real_start, targets = MpiCollectives._start, []
    monkeypatch.setattr(MpiCollectives, "_start", start)
    with connect(path) as comm, pytest.raises(KeyboardInterrupt):
        comm.Allgatherv(values(3, RANK), [np.zeros(3 * SIZE, "int32"), [3] * SIZE])
    del comm
    gc.collect()
    assert targets[0]() is not None


def test_a_rank_that_fails_after_its_part_of_a_request_is_not_missed_in_it(path):
    with configured(path):  # a request that never ends stays on the wrapped communicator
        comm = sdmacoll.Comm(WORLD.Dup())
    request = comm.Ibcast(values(3, RANK), 1)
    request.Wait()
    if RANK == 1:
        with pytest.raises(KeyError), comm:
            raise KeyError("oops")
        return
    with pytest.raises(sdmacoll.PeerLostError, match=r"call 2 \(Barrier"):
        comm.Ibarrier().Wait()
    assert request.find_loss(request.what) is None
    comm.Free()


def test_the_layouts_of_nonblocking_broadcasts_are_checked_too(path):
    with connect(path) as comm:
        comm.Ibcast(np.zeros((2, 3), order="F")).Wait()
        comm.Ibcast(np.zeros((2, 3), order="F" if RANK else "C")).Wait()
        with pytest.raises(
            sdmacoll.MismatchError, match=r"layout in call 2 .*0's travel in C order"
        ):
            list(map(sdmacoll.Comm.Barrier, [comm] * 2))  # the root hears of it from the others


@pytest.mark.parametrize("call", ["Recv", "Probe", "any source"])
def test_a_wait_for_a_message_hears_of_a_failure(path, call):
    comm, buffer = connect(path), np.zeros(1)
    if RANK == 1:
        with pytest.raises(KeyError), comm:
            raise KeyError("oops")
        return
    wait = {
        "Recv": lambda: comm.p2p.Recv(buffer, 1),
        "Probe": lambda: comm.p2p.Probe(1),
        "any source": lambda: comm.p2p.Recv(buffer),
    }[call]
    with pytest.raises(sdmacoll.PeerLostError, match=r"rank 1 \(pid .*left the comm.*oops"):
        wait()
    comm.Free()


def test_nonblocking_calls_are_checked_by_the_next_blocking_one(path):
    with connect(path) as comm:
        comm.Ibarrier().Wait()
        comm.Iallreduce(MPI.IN_PLACE, values(3, RANK), MPI.MAX if RANK == 1 else MPI.SUM).Wait()
        with pytest.raises(sdmacoll.MismatchError, match=r"call 2: .*(SUM.*MAX|MAX.*SUM)"):
            comm.Barrier()


def test_a_blocking_call_against_a_nonblocking_one(path):
    with configured(path):
        comm = sdmacoll.Comm(own := WORLD.Dup())
    request = comm.Ibarrier() if RANK else None
    with pytest.raises(sdmacoll.MismatchError, match=r"rank 0 made the blocking call and rank"):
        comm.Barrier()
    MPI.Request.Wait(request if RANK else own.Ibarrier())  # so that MPI's ends
    comm.Free()
    own.Free()


def test_a_disagreement_that_the_logs_no_longer_have(path, monkeypatch):
    monkeypatch.setattr(agreement, "_LOG_ENTRIES", 1)
    with connect(path) as comm:
        comm.Iallreduce(MPI.IN_PLACE, values(3, RANK), MPI.MAX if RANK == 1 else MPI.SUM).Wait()
        with pytest.raises(sdmacoll.MismatchError, match="or on a nonblocking call before it"):
            comm.Barrier()


def test_a_large_communicator_compares_only_neighbours(path, monkeypatch):
    monkeypatch.setattr(agreement, "_MOST_TOLD", 1)
    words = f"from root {RANK % 2}, but rank . made Bcast of 12 bytes from root {1 - RANK % 2}"
    with connect(path) as comm, pytest.raises(sdmacoll.MismatchError, match=words):
        comm.Bcast(values(3, RANK), RANK % 2)


def test_notices_need_one_context_for_all_communicators(path):
    connect(path).Free()
    lines = len(notices._lines)
    with connect(path) as comm, comm.Split(RANK % 2) as half:
        half.Barrier()
    assert len(notices._lines) == lines
