"""Lets heat spread in a periodic cube, by a 3-D FFT whose data is cut into slabs.

mpirun -np 2 python slab_fft.py [SIDE [STEPS]]
"""

import sys

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
side, steps = [*map(int, sys.argv[1:]), *[16, 20][len(sys.argv) - 1 :]]
bounds = [side * rank // comm.size for rank in range(comm.size + 1)]
own = slice(bounds[comm.rank], bounds[comm.rank + 1])
width = own.stop - own.start


def slabs(shape, axis):
    """The datatype of each rank's part, along that axis."""
    for rank in range(comm.size):
        sizes, starts = list(shape), [0, 0, 0]
        sizes[axis], starts[axis] = bounds[rank + 1] - bounds[rank], bounds[rank]
        yield MPI.C_DOUBLE_COMPLEX.Create_subarray(shape, sizes, starts).Commit()


planes, pencils = np.empty((width, side, side), complex), np.empty((side, width, side), complex)
by_planes, by_pencils = list(slabs(planes.shape, 1)), list(slabs(pencils.shape, 0))
waves = np.fft.fftfreq(side) ** 2
decay = np.exp(-0.01 * (waves[:, None, None] + waves[own, None] + waves))
field = np.random.default_rng(0).random((side, side, side))[own]

for _ in range(steps):
    planes[:] = np.fft.fft2(field)
    comm.Alltoallw([planes, by_planes], [pencils, by_pencils])
    pencils[:] = np.fft.ifft(np.fft.fft(pencils, axis=0) * decay, axis=0)
    comm.Alltoallw([pencils, by_pencils], [planes, by_planes])
    field = np.fft.ifft2(planes).real
    hottest = comm.allreduce(field.max(), op=MPI.MAX)

for datatype in by_planes + by_pencils:
    datatype.Free()
if comm.rank == 0:
    print(f"hottest {hottest:.9e}")
