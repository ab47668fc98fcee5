"""Programs that mix our calls with plain MPI, which needs progress from ranks that are in ours."""

import resource
import time

import numpy as np
import pytest
from mpi4py import MPI
from support import data
from support.paths import NETWORK_PATHS

import sdmacoll

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.host_memory, pytest.mark.any_route]

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
PRIME = 11  # a last axis that the ranks cannot share, as they would that of a Fortran array


def test_a_rank_that_never_waits_still_sends(comm):
    sends = [comm.isend(number, 1) for number in range(500 * (RANK == 0))]
    receives = [comm.irecv(source=0) for _ in range(500 * (RANK == 1))]
    lacking = np.ones(1)
    for _ in range(100):
        time.sleep(2e-3 * (RANK == 0))
        comm.Allreduce(np.array([float(not all(map(MPI.Request.Get_status, receives)))]), lacking)
        if not lacking[0]:
            break
    MPI.Request.waitall(sends)
    assert MPI.Request.waitall(receives) == list(range(len(receives)))
    assert not lacking[0]


def test_a_message_from_before_a_barrier_is_found_after_it(comm, path):
    missed = 0
    for turn in range(200):
        if RANK == 0:
            comm.send(turn, 1)
        comm.Barrier()
        if RANK == 1:
            missed += not comm.iprobe(0)
            assert comm.recv(source=0) == turn
    assert missed <= (199 if path in NETWORK_PATHS else 10)  # there it takes another connection


def test_a_waiter_serves_a_window_with_no_nap_for_each_request(comm):
    """A nap for each would make at least 300. A busy machine makes some."""
    counter, one, old = np.zeros(1, "i8"), np.ones(1, "i8"), np.zeros(1, "i8")
    win = MPI.Win.Create(counter, comm=comm)
    sleeps = []
    for _ in range(3):
        before = voluntary_switches()
        for _ in range(300 * (RANK == 1)):
            win.Lock(0)
            win.Fetch_and_op(one, old, 0)
            win.Unlock(0)
        comm.Barrier()
        sleeps.append(voluntary_switches() - before)
    win.Free()
    assert RANK or counter[0] == 900
    assert RANK or SIZE > 2 or min(sleeps) < 250, sleeps


def voluntary_switches():
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


class Arrays:
    """Makes an array in a random order and slicing, or else its twin that mpi4py takes."""

    def __init__(self, random, is_plain):
        self.random, self.is_plain = random, is_plain

    def like(self, values, order):
        """`order` is the one that all ranks have, if they must, or else None."""
        order = order or self.random.choice(["C", "F"])
        steps = self.random.choice([1, 1, 2, -1], values.ndim)
        if order == "F" and self.random.random() < 0.5:
            steps[:] = 1
        if self.is_plain:
            return values.copy("C")
        whole = np.zeros(np.multiply(values.shape, abs(steps)), values.dtype, order)
        view = whole[tuple(slice(None, None, step) for step in steps)]
        view[...] = values
        return view


def program(comm, seed, is_plain):
    """Returns all that this rank has received."""
    common, own = np.random.default_rng(seed), np.random.default_rng([seed, RANK, 1])
    arrays, results, pending = Arrays(own, is_plain), [], []
    counter = np.zeros(1, "i8")
    win = MPI.Win.Create(counter, comm=comm)
    for turn in range(25):
        shape = (*common.integers(2, [6, 60][turn % 5 == 0], common.integers(0, 3)), PRIME)
        root, source, dest = map(int, common.integers(SIZE, size=3))

        def fresh(*leading, order=None, shape=shape, turn=turn):
            count = int(np.prod((*leading, *shape)))
            return arrays.like(data.values(count, RANK, turn).reshape(*leading, *shape), order)

        letter, way = data.block(int(2 ** common.uniform(0, 20)), source, turn), common.integers(3)
        if dest == RANK and way == 0:  # the sender then blocks until this rank's MPI has moved
            results.append(np.zeros_like(letter))
            pending.append(comm.Irecv(results[-1], source, turn))
        if source == RANK:
            comm.Send(letter, dest, turn) if way == 0 else None
            pending += [comm.Isend(letter, dest, turn)] if way else []
        if common.integers(SIZE + 1) == RANK:
            win.Lock(root)
            win.Accumulate(np.array([turn], "i8"), root)
            win.Unlock(root)

        name = common.choice(
            ["Bcast", "Allgather", "Scatter", "Gather", "Alltoall", "Allreduce", "Barrier"]
        )
        if name == "Bcast":
            comm.Bcast(recv := fresh(), root)
        elif name == "Scatter":
            comm.Scatter(fresh(SIZE), recv := fresh(), root)
        elif name == "Gather":
            comm.Gather(fresh(order="C"), recv := fresh(SIZE), root)
        elif name == "Allreduce":
            comm.Allreduce(fresh(), recv := fresh(order="C"))
        elif name == "Barrier":
            recv = comm.Barrier()
        else:
            send = fresh(SIZE) if name == "Alltoall" else fresh()
            pending.append(getattr(comm, f"I{name.lower()}")(send, recv := fresh(SIZE)))
        results.append(recv)

        if dest == RANK and way:
            status = MPI.Status()
            while way == 1 and not comm.Iprobe(source, turn):
                pass
            comm.Probe(source, turn, status)
            results.append(np.zeros(status.count, np.uint8))
            comm.Recv(results[-1], source, turn)
    MPI.Request.Waitall(pending)
    win.Free()
    return [*results, counter]


@pytest.mark.parametrize("seed", range(3))
def test_what_finishes_under_mpi4py_finishes_with_equal_arrays(comm, seed):
    expected, got = program(WORLD, seed, True), program(comm, seed, False)
    for index, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        assert np.array_equal(ours, theirs), index
    assert sum(comm.stats().values()) == 25


@pytest.mark.parametrize("copy", [MPI.Request, lambda request: MPI.Request.f2py(request.py2f())])
def test_requests_that_mpi_carries_may_end_through_a_copy(copy):
    with sdmacoll.Comm(MPI.COMM_WORLD) as parent:
        comm, request = parent.Idup()
        request.Wait()
        for turn in range(50):
            request = comm.Iallreduce(
                data.values(4, comm.rank, turn), total := np.zeros(4, "int32")
            )
            copy(request).Wait()
            assert (total == sum(data.values(4, peer, turn) for peer in range(comm.size))).all()
            request = comm.Ibcast(shared := data.values(4, comm.rank, turn))
            copy(request).Wait()
            assert (shared == data.values(4, 0, turn)).all()
        assert comm.stats()["mpi"] == 100
        comm.Free()


@pytest.mark.host_memory
@pytest.mark.any_route
def test_mpi_runs_a_python_op_while_we_call_it(comm):
    """MPI holds its lock in the callback, which needs the GIL."""

    def add(first, second, _):
        time.sleep(1e-4)
        np.frombuffer(second, int)[:] += np.frombuffer(first, int)

    op, size = MPI.Op.Create(add, commute=True), comm.size
    for turn in range(40):
        theirs, ours = np.array([comm.rank + turn]), np.array([comm.rank * turn])
        request = WORLD.Iallreduce(MPI.IN_PLACE, theirs, op)
        for _ in range(5):
            comm.Ibarrier().Wait()
        comm.Iallreduce(MPI.IN_PLACE, ours).Wait()
        request.Wait()
        assert (theirs[0], ours[0]) == (sum(range(size)) + size * turn, sum(range(size)) * turn)
    op.Free()
