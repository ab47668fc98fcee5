"""Allgather on a stream, and then from a graph: mpirun -np 4 python stream_and_graph.py

CuPy documents stream capture as unsupported on HIP, so the second half may be refused there.
"""

import cupy
import numpy as np
from mpi4py import MPI

import sdmacoll

N, ROUNDS = 4096, 5


def block(rank, turn):
    return np.arange(N, dtype="int32") * turn + rank


cupy.cuda.Device(MPI.COMM_WORLD.rank % cupy.cuda.runtime.getDeviceCount()).use()

with sdmacoll.Comm(MPI.COMM_WORLD, timeout=60) as comm, cupy.cuda.Stream(non_blocking=True) as s:
    mine = cupy.asarray(block(comm.rank, 0))
    everyones = sdmacoll.empty((comm.size, N), "int32", device="gpu")
    comm.Allgather(mine, everyones)  # the first GPU call sets up, so it cannot be captured

    def check(turn):
        s.synchronize()
        assert np.array_equal(everyones.get(), [block(rank, turn) for rank in range(comm.size)])

    mine.set(block(comm.rank, 1))
    comm.Allgather(mine, everyones, stream=s)  # it only enqueues
    check(1)

    s.begin_capture()
    comm.Allgather(mine, everyones, stream=s)
    graph = s.end_capture()
    for turn in range(2, ROUNDS + 1):  # every rank replays equally often
        mine.set(block(comm.rank, turn))
        graph.launch(s)
        check(turn)

    if comm.rank == 0:
        print(f"all {ROUNDS} rounds were gathered")
