"""Short calls on plain arrays bypass the executor, and must not differ from it."""

import time

import numpy as np
import pytest
from mpi4py import MPI
from support.data import values
from support.paths import connect, only

import sdmacoll
from sdmacoll._core.dispatch.shortcut import shortcuts_taken

pytestmark = [pytest.mark.mpi, pytest.mark.host_memory, pytest.mark.any_route]

NAMES = ["Allgather", "Alltoall", "Allreduce"]


def compare_with_mpi(comm, name, count, turn, dtype="int32", wrap=lambda array: array):
    send = values(count * (comm.size if name == "Alltoall" else 1), comm.rank, turn, dtype)
    ours, theirs = np.zeros((2, count * (1 if name == "Allreduce" else comm.size)), dtype)
    getattr(comm, name)(wrap(send), ours)
    getattr(MPI.COMM_WORLD, name)(send, theirs)
    assert np.array_equal(ours, theirs), (name, count)


@pytest.mark.parametrize("name", NAMES)
def test_the_last_rank_to_arrive_takes_it(comm, path, name):
    counts, before = [1, 5, 10, 11, 200, 500], shortcuts_taken()
    narrow = "uint32" if name == "Allreduce" else "uint8"  # Open MPI's short sums saturate
    for turn, count in enumerate(counts):
        time.sleep(0.002 * (turn % (comm.size + 1) == comm.rank))  # the others then step back
        compare_with_mpi(comm, name, count, turn, ["int32", narrow][turn % 2])
    taken = MPI.COMM_WORLD.allreduce(shortcuts_taken() - before)
    if path in ("shm", "staged"):
        assert taken >= len(counts)
    else:
        assert taken == 0
    assert comm.stats() == only(path, len(counts))


@pytest.mark.parametrize("name", NAMES)
def test_ranks_need_not_agree_on_taking_it(comm, name):
    for turn in range(2 * comm.size):
        wrap = memoryview if turn % comm.size == comm.rank else lambda array: array
        before = shortcuts_taken()
        compare_with_mpi(comm, name, 3 + 100 * turn, turn, wrap=wrap)
        assert wrap is not memoryview or shortcuts_taken() == before


@pytest.mark.mpi(min_size=2)
def test_a_disagreement_leaves_the_buffers_alone(path):
    with connect(path, timeout=30) as comm:
        own = values(4, comm.rank, 0, "int32")
        with pytest.raises(sdmacoll.MismatchError):
            comm.Allreduce(MPI.IN_PLACE, own, MPI.MAX if comm.rank else MPI.SUM)
        assert np.array_equal(own, values(4, comm.rank, 0, "int32"))
