"""A large machine's plans, on a few ranks with an injected topology."""

import time
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI
from support import data, order
from support.paths import PATHS, barriers_on_tree, on_a_tree

import sdmacoll
from sdmacoll._api import connection

pytestmark = [
    pytest.mark.mpi(min_size=3),
    pytest.mark.host_memory,
    pytest.mark.parametrize("path", [path for path in PATHS if path == "shm"]),
]

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size


@pytest.fixture(params=[False, True], ids=["own cores", "oversubscribed"])
def is_oversubscribed(request):
    return request.param


@pytest.fixture
def comm(path, is_oversubscribed):
    """Only rank 0 finds that the ranks outnumber the CPUs, if any does."""
    verdict = is_oversubscribed and RANK == 0
    with (
        on_a_tree(),
        mock.patch.object(connection, "is_oversubscribed", return_value=verdict),
        mock.patch.object(connection, "set_own_core"),
        sdmacoll.Comm(WORLD, timeout=60) as comm,
    ):
        yield comm


def taken(comm, call, *arguments):
    """Its route, and how many barriers it had."""
    calls = comm._connected().calls
    routes, barriers = calls.routes(), barriers_on_tree(comm)
    if request := call(*arguments):
        request.Wait()
    [route] = [name for name, count in calls.routes().items() if count > routes[name]]
    return route, barriers_on_tree(comm) - barriers


def total(comm, count, turn):
    inputs = [order.operands(count, "f4", rank, turn) for rank in range(SIZE)]
    return order.reduced("SUM", inputs, order.machines_of(WORLD))


@pytest.mark.parametrize("name", ["Allreduce", "Iallreduce"])
def test_each_route_of_a_reduction(comm, is_oversubscribed, name):
    cases = [
        *[(count, np.empty, ("eager", 1)) for count in (1, 2, 7, 8, 9)],  # packed up to 32 bytes
        (2048, np.empty, ("eager", 2 - is_oversubscribed)),
        (2049, np.empty, ("staged", 3)),
        (2049, sdmacoll.empty, ("pull", 2)),
    ]
    for turn, (count, empty, expected) in enumerate(cases * SIZE):
        send, recv = empty(count, "f4"), empty(count, "f4")
        send[:] = order.operands(count, "f4", RANK, turn)
        time.sleep(0.002 * (turn // len(cases) == RANK))  # so each is the last in turn
        assert taken(comm, getattr(comm, name), send, recv) == expected
        assert np.array_equal(recv, total(comm, count, turn))


def test_short_calls_that_stay_flat_alternate_with_long_ones(path):
    with on_a_tree(most_read_flat=8 << 10), sdmacoll.Comm(WORLD, timeout=60) as comm:
        for turn, count in enumerate([2, 2049] * 5):
            array = order.operands(count, "f4", RANK, turn).copy()
            _, barriers = taken(comm, comm.Allreduce, MPI.IN_PLACE, array)
            assert (barriers > 0) == (count > 2)
            assert np.array_equal(array, total(comm, count, turn))


def test_each_route_of_a_broadcast(comm):
    cases = [
        (8192, np.empty, "eager"),
        (8192, sdmacoll.empty, "eager"),
        (8193, np.empty, "staged"),
        (300_000, np.empty, "staged"),
        (8193, sdmacoll.empty, "pull"),
    ]
    for turn, (count, empty, route) in enumerate(cases * 4):  # through all header slots
        root = turn % SIZE
        array = (empty if root == RANK else np.empty)(count, "i4")
        array[:] = data.values(count, RANK, turn)
        found, barriers = taken(comm, comm.Bcast, array, root)
        assert (found, barriers >= 2) == (route, route != "eager")
        assert np.array_equal(array, data.values(count, root, turn))


def test_ranks_whose_offers_differ_go_on_by_the_flat_plans(comm):
    array = (sdmacoll.empty if RANK else np.empty)(5000, "f4")
    array[:] = order.operands(5000, "f4", RANK, 0)
    assert taken(comm, comm.Allreduce, MPI.IN_PLACE, array) == ("staged", 1)
    assert np.array_equal(array, total(comm, 5000, 0))


def test_a_rank_that_runs_ahead_in_another_call_is_named(comm):
    if RANK == 0:
        comm.Bcast(np.zeros(1))  # which neither waits nor comes to the tree
    else:
        with pytest.raises(sdmacoll.MismatchError, match=r"rank 0 .*Bcast"):
            comm.Allreduce(MPI.IN_PLACE, np.zeros(3000))
    WORLD.Barrier()


def test_a_timeout_names_only_the_rank_that_has_not_come(comm):
    comm._set_timeout(0.3)
    if RANK < SIZE - 1:
        with pytest.raises(sdmacoll.TimeoutError, match=f"waiting for rank {SIZE - 1} ") as caught:
            comm.Allreduce(MPI.IN_PLACE, np.zeros(3000))
        assert str(caught.value).count("(pid") == 1
    WORLD.Barrier()
