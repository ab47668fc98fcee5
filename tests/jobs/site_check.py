"""A short job for each site, which needs only NumPy and mpi4py. It reports what it ran on."""

import importlib.util
import os
import platform
import sys
import time

import numpy as np
from mpi4py import MPI

import sdmacoll

comm = sdmacoll.Comm(MPI.COMM_WORLD, timeout=60)
rank, size = comm.rank, comm.size
left, right = (rank - 1) % size, (rank + 1) % size


def values(count, rank, turn=0):
    return np.arange(count) * 7.0 + rank * 100_003 + turn


def gathered(count, turn=0):
    return np.stack([values(count, peer, turn) for peer in range(size)])


for count in (1, 3000, 200_000):
    for allocate in (np.empty, sdmacoll.empty):
        comm.Allgather(values(count, rank), whole := allocate((size, count)))
        assert np.array_equal(whole, gathered(count))
        comm.Allreduce([values(count, rank), MPI.DOUBLE], [total := allocate(count), MPI.DOUBLE])
        assert np.array_equal(total, gathered(count).sum(0))

every_other = MPI.DOUBLE.Create_vector(5, 1, 2).Commit()
for turn in range(60):  # the waiter or the background thread may finish each request
    whole, letter, spread = np.empty((size, 2000)), np.empty(20_000), np.zeros(10)
    time.sleep(3e-3 * (turn % 3 == rank))
    requests = [comm.Iallgather(values(2000, rank, turn), whole), MPI.REQUEST_NULL]
    requests += [comm.p2p.Irecv(letter, left, 1), comm.p2p.Irecv([spread, 1, every_other], left, 2)]
    requests += [comm.p2p.Isend(values(len(letter), rank, turn), right, 1), comm.Ibarrier()]
    requests += [comm.p2p.Isend(values(5, rank, turn), right, 2), comm.isend(turn, right)]
    time.sleep(1e-3 * (turn % 4))
    while turn % 5 == 0 and not requests[0].Get_status():
        pass
    MPI.Request.Waitall(requests, statuses := [])
    assert (statuses[2].source, statuses[2].Get_count(MPI.DOUBLE)) == (left, len(letter))
    assert np.array_equal(whole, gathered(2000, turn))
    assert np.array_equal(letter, values(len(letter), left, turn))
    assert np.array_equal(spread[::2], values(5, left, turn))
    assert comm.recv(source=left) == turn

letter = np.empty(1 << 20)
request = comm.Irecv(letter, left)
comm.Send(values(len(letter), rank), right) if rank == 0 else None
comm.Barrier()  # in which its receiver keeps MPI moving
comm.Send(values(len(letter), rank), right) if rank else None
request.Wait()
assert np.array_equal(letter, values(len(letter), left))

with comm.Create_cart([size]) as grid:
    grid.Bcast(shared := values(9, rank))
    assert np.array_equal(shared, values(9, 0))
    if has_petsc := importlib.util.find_spec("petsc4py"):
        from petsc4py import PETSc

        for each in (comm, grid):
            vector = PETSc.Vec().createMPI(4 * size, comm=each)
            vector.set(rank + 1)
            assert vector.sum() == 2 * size * (size + 1)
            vector.destroy()

facts = [
    f"Python {platform.python_version()}",
    f"NumPy {np.__version__}",
    "{} {}".format(MPI.get_vendor()[0], ".".join(map(str, MPI.get_vendor()[1]))),
    f"{MPI._sizeof(MPI.Request)}-byte handles",
    comm._connected().describe(),
    *["PETSc"] * bool(has_petsc),
    "by " + " and ".join(path for path, calls in comm.stats().items() if calls),
]
os.write(sys.stdout.fileno(), f"rank {rank}: {', '.join(facts)}\n".encode())
