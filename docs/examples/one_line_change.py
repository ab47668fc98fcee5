"""Power iteration on a matrix split by rows: mpirun -np 4 python one_line_change.py"""

import numpy as np
from mpi4py import MPI

import sdmacoll

comm = sdmacoll.Comm(MPI.COMM_WORLD)  # was: comm = MPI.COMM_WORLD

n = 120 * comm.size
matrix = np.random.default_rng(0).random((n, n)) if comm.rank == 0 else np.empty((n, n))
comm.Bcast(matrix, root=0)
rows = np.split(matrix, comm.size)[comm.rank]

vector = np.ones(n)
for _ in range(50):
    comm.Allgather(rows @ vector, vector)
    eigenvalue = np.linalg.norm(vector)
    vector /= eigenvalue

assert np.allclose(matrix @ vector, eigenvalue * vector)
if comm.rank == 0:
    print(f"largest eigenvalue {eigenvalue:.3f}; calls by path: {comm.stats()}")
