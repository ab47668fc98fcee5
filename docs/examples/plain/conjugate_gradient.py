"""Solves Poisson's equation on a square by conjugate gradients. Each rank has a strip of rows.

mpirun -np 2 python conjugate_gradient.py [SIDE [SOLVES]]
"""

import sys

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
side, solves = [*map(int, sys.argv[1:]), *[32, 5][len(sys.argv) - 1 :]]
first, end = side * comm.rank // comm.size, side * (comm.rank + 1) // comm.size
above = comm.rank - 1 if comm.rank else MPI.PROC_NULL
below = comm.rank + 1 if comm.rank + 1 < comm.size else MPI.PROC_NULL
padded = np.zeros((end - first + 2, side + 2))


def laplacian(field):
    padded[1:-1, 1:-1] = field
    comm.Sendrecv(padded[1], above, recvbuf=padded[-1], source=below)
    comm.Sendrecv(padded[-2], below, recvbuf=padded[0], source=above)
    return 4 * field - padded[:-2, 1:-1] - padded[2:, 1:-1] - padded[1:-1, :-2] - padded[1:-1, 2:]


def dot(a, b):
    return comm.allreduce(np.vdot(a, b))


def solve(source):
    solution, residual, direction = np.zeros_like(source), source.copy(), source.copy()
    start = error = dot(residual, residual)
    while error > 1e-20 * start:
        image = laplacian(direction)
        step = error / dot(direction, image)
        solution += step * direction
        residual -= step * image
        error, before = dot(residual, residual), error
        direction = residual + error / before * direction
    return solution


total = 0
for number in range(solves):
    source = np.random.default_rng(number).random((side, side))[first:end]
    solution = solve(source)
    assert np.allclose(laplacian(solution), source)
    total += dot(solution, source)
if comm.rank == 0:
    print(f"energy {total:.9e}")
