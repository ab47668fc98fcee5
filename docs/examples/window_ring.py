"""Pass a block round a ring with put_signal: mpirun -np 4 python window_ring.py"""

import numpy as np
from mpi4py import MPI

import sdmacoll

DATA, FREE = 0, 1

with sdmacoll.Comm(MPI.COMM_WORLD) as comm, comm.window(1024, "int64", signals=2) as win:
    left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    block = np.arange(1024) + comm.rank
    for step in range(1, comm.size + 1):
        win.wait_signal(right, step - 1, signal=FREE)  # it has read our previous block
        win.put_signal(block, right, signal=DATA)
        win.wait_signal(left, step, signal=DATA)
        block = win.local.copy()
        win.put_signal(b"", left, signal=FREE)

    assert np.array_equal(block, np.arange(1024) + comm.rank)
    if comm.rank == 0:
        print(f"every block came home; calls by path: {comm.stats()}")
