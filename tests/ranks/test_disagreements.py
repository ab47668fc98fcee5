"""Ranks that disagree get a MismatchError with both sides' values, never a hang or wrong data."""

import numpy as np
import pytest
from mpi4py import MPI
from support.arrays import (
    empty,
    host,
    same,
    sized,
    values,
    xp,
    zeros,
)
from support.paths import NETWORK_PATHS, connect, set_up_gpu

import sdmacoll

pytestmark = pytest.mark.mpi(min_size=2)

FIRST = sized(1, 4)  # setting up the GPU takes numbers too


@pytest.fixture
def comm(path):
    with connect(path) as comm:
        set_up_gpu(comm)
        yield comm


@pytest.mark.parametrize("sizes", [(8, 16), (8, 100_000), (100_000, 100_004), (0, 4)])
def test_allgather_sizes(comm, path, sizes):
    nbytes = sizes[comm.rank == 1]
    recv = zeros(nbytes * comm.size, np.uint8)
    with pytest.raises(sdmacoll.MismatchError) as caught:
        comm.Allgather(xp.full(nbytes, 1 + (comm.rank == 1), np.uint8), recv)
    assert all(f"Allgather of {size} bytes" in str(caught.value) for size in sizes)
    # Across a network, ranks that agree with each other may have made a start.
    assert set(np.unique(host(recv))) <= {0, (path in NETWORK_PATHS) * (1 + (comm.rank == 1))}
    with pytest.raises(sdmacoll.MismatchError, match="failed earlier"):
        comm.Barrier()


def bcast_then_barrier(comm, buffer, root):
    comm.Bcast(buffer, root)
    comm.Barrier()


@pytest.mark.parametrize("sizes", [(8, 16), (8, 100_000), (100_000, 8)])
def test_bcast_sizes(comm, sizes):
    buffer = xp.full(sizes[comm.rank != 0], comm.rank, np.uint8)
    with pytest.raises(sdmacoll.MismatchError) as caught:
        bcast_then_barrier(comm, buffer, 0)
    assert all(f"Bcast of {size} bytes" in str(caught.value) for size in sizes)
    assert (host(buffer) == comm.rank).all()


@pytest.mark.parametrize("count", [2, 50_000])
@pytest.mark.parametrize("shift", [0, 1], ids=["all send", "all receive"])
def test_roots(comm, count, shift):
    buffer = values(count, comm.rank)
    with pytest.raises(
        sdmacoll.MismatchError, match=rf"call {FIRST}: .* from root \d.*, but .* from root \d"
    ):
        bcast_then_barrier(comm, buffer, (comm.rank + shift) % comm.size)
    assert same(buffer, values(count, comm.rank))


def test_ranks_that_only_ever_send_still_find_out(comm):
    def broadcast_for_ever():
        while True:
            comm.Bcast(values(1, comm.rank), comm.rank)

    with pytest.raises(sdmacoll.MismatchError, match=f"disagree on call {FIRST}:"):
        broadcast_for_ever()


@pytest.mark.parametrize("other", ["Allgather", "window", "Dup"])
def test_operations(comm, other):
    arguments = {"Allgather": (empty(0), empty(0)), "window": (4,), "Dup": ()}[other]
    comm.Barrier()
    with pytest.raises(sdmacoll.MismatchError, match=f"call {FIRST + 1}") as caught:
        comm.Barrier() if comm.rank else getattr(comm, other)(*arguments)
    assert "Barrier" in str(caught.value)
    assert other in str(caught.value)


def test_allgatherv_counts_with_the_same_sum(comm):
    counts = ([1, 3] if comm.rank else [3, 1]) + [2] * (comm.size - 2)
    with pytest.raises(sdmacoll.MismatchError, match=r"expects blocks of \[(4, 12|12, 4)"):
        comm.Allgatherv(values(counts[comm.rank], 0), [zeros(sum(counts), "int32"), counts])


@pytest.mark.host_memory
def test_transports():
    with pytest.raises(sdmacoll.MismatchError, match="'shm' and rank 1 for 'sdma'"):
        sdmacoll.Comm(MPI.COMM_WORLD, transport="sdma" if MPI.COMM_WORLD.rank else "shm")
