"""Ranks time two ways to move a call's bytes, and each way gives the same result."""

import numpy as np
import pytest
from mpi4py import MPI
from support.data import values
from support.paths import PATHS, effective, takes_route

import sdmacoll
from sdmacoll._core.shm.autotuning import Question

pytestmark = [
    pytest.mark.mpi(min_size=2),
    pytest.mark.host_memory,
    pytest.mark.parametrize("path", [path for path in PATHS if path in ("shm", "staged")]),
]

COUNT = 70_001
TURNS = range(4)  # each size class begins with two calls by either way
DIRECT = {"Allgather": "pull", "Alltoall": "pull", "Gather": "push", "Scatter": "pull"}


def compare_with_mpi(comm, name, turn, allocate=np.zeros):
    """The arrays start off a cache line, by a different amount on each rank."""
    sent = COUNT * (comm.size if name in ("Alltoall", "Scatter") else 1)
    received = COUNT * (comm.size if name in ("Allgather", "Alltoall", "Gather") else 1)
    send, ours = (allocate(n + comm.rank, "int32")[comm.rank :] for n in (sent, received))
    send[:], theirs = values(sent, comm.rank, turn), np.zeros(received, "int32")
    root = {} if name.startswith("All") else {"root": 1}
    getattr(comm, name)(send, ours, **root)
    getattr(MPI.COMM_WORLD, name)(send, theirs, **root)
    assert np.array_equal(ours, theirs)


def has_settled(comm, question, autotuner=None):
    """On some rank. Oversubscribed ones make no such trial."""
    queues = comm._connected().queues
    settled = (autotuner or queues.collectives.autotuner).settled()
    return bool(comm.allreduce(question in settled)) != queues.machine.oversubscribed


@pytest.mark.parametrize("name", DIRECT)
def test_the_root_tries_both_routes_for_ordinary_arrays(comm, path, name):
    for turn in TURNS:
        is_direct = effective(path, comm) == "shm" and turn < 2
        with takes_route(comm, DIRECT[name] if is_direct else "staged"):
            compare_with_mpi(comm, name, turn)


@pytest.mark.parametrize("name", ["Allgather", "Alltoall", "Allreduce", "Gather", "Reduce"])
def test_both_kinds_of_store_into_peers_buffers(comm, name):
    for turn in TURNS:
        compare_with_mpi(comm, name, turn, sdmacoll.zeros)
    assert has_settled(comm, Question.DIRECT_STORES)


@pytest.mark.parametrize("name", ["Gather", "Scatter", "Reduce"])
def test_both_kinds_of_store_into_staging(comm, name):
    for turn in range(36):  # which has four staged calls, whichever route is the faster
        compare_with_mpi(comm, name, turn)
    assert has_settled(comm, Question.STAGING_STORES)


def test_both_kinds_of_store_into_a_window(comm):
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    with comm.window(COUNT + 1, "int32") as win:
        for turn in TURNS:
            win.put_signal(values(COUNT, comm.rank, turn), right, offset=1)
            win.wait_signal(left, turn + 1)
            assert np.array_equal(win.local, [0, *values(COUNT, left, turn)])
            comm.Barrier()
        assert has_settled(comm, Question.DIRECT_STORES, win._autotuner())
