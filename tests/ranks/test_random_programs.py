"""Seeded random programs, with plain mpi4py as the oracle."""

import numpy as np
import pytest
from mpi4py import MPI
from support import data
from support.arrays import (
    ON_GPU,
    empty,
    place,
    same,
    sized,
)
from support.paths import only

import sdmacoll

pytestmark = pytest.mark.mpi

CALLS = sized(60, 20)


class Arrays:
    """Makes each array twice: plain for mpi4py, and in this rank's own random form for us."""

    def __init__(self, random, dtype, all_shared):
        self.random, self.dtype, self.all_shared = random, np.dtype(dtype), all_shared

    def pair(self, count):
        plain = data.block(count * self.dtype.itemsize, *self.random.integers(1 << 30, size=2))
        plain = plain.view(self.dtype)
        shared = self.all_shared or self.random.random() < 0.5
        step = 1 if self.all_shared else self.random.choice([1, 1, 1, 2, -1])
        ours = empty(count * abs(step), self.dtype, shared)[::step]
        ours[:] = place(plain)
        return plain, ours


def random_count(common):
    return int(2 ** common.uniform(0, 16)) * (common.random() > 0.1)


def allgather(comm, common, own, arrays):
    count = random_count(common)
    sends = (MPI.IN_PLACE,) * 2 if common.random() < 0.3 else arrays.pair(count)
    recvs = arrays.pair(count * comm.size)
    MPI.COMM_WORLD.Allgather(sends[0], recvs[0])
    comm.Allgather(sends[1], recvs[1])
    return recvs


def allgatherv(comm, common, own, arrays):
    counts = [random_count(common) for _ in range(comm.size)]
    scattered = common.random() < 0.5 and own.random() < 0.7 and comm.size > 1
    displacements, end = [0] * comm.size, 0
    for rank in own.permutation(comm.size) if scattered else range(comm.size):
        displacements[rank] = end + scattered * int(own.integers(9))
        end = displacements[rank] + counts[rank]
    sends = (MPI.IN_PLACE,) * 2 if common.random() < 0.3 else arrays.pair(counts[comm.rank])
    recvs = arrays.pair(end)
    MPI.COMM_WORLD.Allgatherv(sends[0], [recvs[0], (counts, displacements)])
    comm.Allgatherv(sends[1], [recvs[1], (counts, displacements)])
    return recvs


def bcast(comm, common, own, arrays):
    root, buffers = int(common.integers(comm.size)), arrays.pair(random_count(common))
    MPI.COMM_WORLD.Bcast(buffers[0], root)
    comm.Bcast(buffers[1], root)
    return buffers


@pytest.mark.parametrize("seed", range(4))
def test_same_results_as_mpi4py(comm, path, seed):
    common, own = np.random.default_rng(seed), np.random.default_rng([seed, comm.rank, 1])
    for turn in range(CALLS):
        call = common.choice([allgather, allgatherv, bcast])
        arrays = Arrays(own, common.choice(["u1", "i2", "i4", "i8"]), common.random() < 0.3)
        expected, got = call(comm, common, own, arrays)
        assert same(got, expected), (turn, call.__name__)
    assert comm.stats() == only(path, CALLS)


def finish(requests, own):
    own.shuffle(requests)
    if own.random() < 0.5:
        MPI.Request.Waitall(requests)
    for request in requests:
        request.Wait()


def mixed_round(comm, p2p, seed):
    """Returns all that this rank received. A receive names its source, and its tag or, for a source
    whose messages are received in order, any tag. So the matching is determined."""
    common, own = np.random.default_rng(seed), np.random.default_rng([*seed, comm.rank, 1])
    arrays = Arrays(own, "u1", common.random() < 0.3)
    ours = isinstance(comm, sdmacoll.Comm)
    messages = [
        (
            *map(int, common.integers(comm.size, size=2)),
            int(common.integers(3)),
            random_count(common),
        )
        for _ in range(12)
    ]
    in_order = common.random(comm.size) < 0.5
    requests, results = [], []

    def collective():
        count, root = 4 * random_count(common), int(common.integers(comm.size))
        kind = common.choice(["Allgather", "Bcast", "Barrier", "Iallgather", "Ibcast", "Ibarrier"])
        send, recv = arrays.pair(count)[ours], arrays.pair(count * comm.size)[ours]
        arguments = {"r": (send, recv), "t": (recv, root)}[kind[-1]] * ("arrier" not in kind)
        if request := getattr(comm, kind)(*arguments):
            requests.append(request)
        results.append(recv)

    for source, dest, tag, count in messages:
        if source == comm.rank:
            requests.append(p2p.Isend(arrays.pair(count)[ours], dest, tag))
        if common.random() < 0.2:
            collective()
    incoming = [message for message in messages if message[1] == comm.rank]
    turns = own.permutation(3)
    for source, _, tag, count in sorted(
        incoming, key=lambda m: 0 if in_order[m[0]] else turns[m[2]]
    ):
        recv, status = arrays.pair(count + int(own.integers(3)))[ours], MPI.Status()
        wanted = MPI.ANY_TAG if in_order[source] and own.random() < 0.5 else tag
        way = own.choice(["Recv", "Probe", "Irecv"])
        if way == "Probe":
            p2p.Probe(source, wanted, status)
            results.append([status.source, status.tag, status.count])
        if way == "Irecv":
            requests.append(p2p.Irecv(recv, source, wanted))
        else:
            p2p.Recv(recv, source, wanted, status)
        results += [recv, [status.source, status.tag, status.count] * (way != "Irecv")]
    collective()
    finish(requests, own)

    # Blocking calls around a ring, and then from anyone, sorted by the source.
    left, right, count = (
        (comm.rank - 1) % comm.size,
        (comm.rank + 1) % comm.size,
        random_count(common),
    )
    send, recv = arrays.pair(count)[ours], arrays.pair(count)[ours]
    p2p.Sendrecv(send, right, 5, recv, left, 5)
    counts = [random_count(common) for _ in range(comm.size)]
    whole = arrays.pair(sum(counts) + comm.size)[ours]
    if ON_GPU and not whole.flags.c_contiguous:  # parts of such a view are refused there
        whole = whole.copy()
    places = counts, [sum(counts[:rank]) + rank for rank in range(comm.size)]
    comm.Iallgatherv(arrays.pair(counts[comm.rank])[ours], [whole, places]).Wait()
    if comm.rank:
        p2p.Send(send, 0, 6)
    by_source = {}
    for source in range(1, 0 if comm.rank else comm.size):
        buffer, status = np.zeros(count, np.uint8), MPI.Status()
        # From any source, MPICH 5.0.2 itself misses a message that comes from another machine.
        p2p.Recv(buffer, MPI.ANY_SOURCE if ours else source, 6, status)
        by_source[status.source] = buffer
    results += [recv, whole, *(by_source[source] for source in sorted(by_source))]
    comm.Barrier()
    return results


@pytest.mark.parametrize("seed", range(3))
def test_messages_and_nonblocking_calls_give_mpi4pys_results(comm, seed):
    for turn in range(sized(12, 4)):
        expected = mixed_round(MPI.COMM_WORLD, MPI.COMM_WORLD, [seed, turn])
        got = mixed_round(comm, comm.p2p, [seed, turn])
        for index, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
            assert same(ours, theirs), (turn, index)
