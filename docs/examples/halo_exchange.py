"""Heat diffusion on a 2-D grid of ranks, checked against one process: mpirun -np 4 python FILE."""

import numpy as np
from mpi4py import MPI

import sdmacoll

TILE, STEPS = 64, 50


def diffuse(field):
    """One step for the inside of a field that has a border of one cell."""
    field[1:-1, 1:-1] = (
        field[:-2, 1:-1] + field[2:, 1:-1] + field[1:-1, :-2] + field[1:-1, 2:]
    ) / 4


world = sdmacoll.Comm(MPI.COMM_WORLD)
grid = world.Create_cart(MPI.Compute_dims(world.size, 2))
up, down = grid.Shift(0, 1)  # MPI.PROC_NULL at the edges
left, right = grid.Shift(1, 1)

whole = np.random.default_rng(0).random([TILE * length + 2 for length in grid.dims])
mine = tuple(slice(TILE * index, TILE * (index + 1) + 2) for index in grid.coords)
tile = whole[mine].copy()
# A neighbour, the edge that it needs, and the border that it fills. Columns are strided views.
sides = [
    (up, tile[1, 1:-1], tile[0, 1:-1]),
    (down, tile[-2, 1:-1], tile[-1, 1:-1]),
    (left, tile[1:-1, 1], tile[1:-1, 0]),
    (right, tile[1:-1, -2], tile[1:-1, -1]),
]

for _ in range(STEPS):
    requests = [grid.p2p.Irecv(border, neighbour) for neighbour, _, border in sides]
    requests += [grid.p2p.Isend(edge, neighbour) for neighbour, edge, _ in sides]
    for request in requests:  # MPI.Request.Waitall(requests) works too, but is slower
        request.Wait()
    diffuse(tile)
    diffuse(whole)

assert np.array_equal(tile[1:-1, 1:-1], whole[mine][1:-1, 1:-1])
if grid.rank == 0:
    print(f"{STEPS} steps on {grid.dims} ranks match one process; calls by path: {grid.stats()}")
