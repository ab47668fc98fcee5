"""JAX arrays. They can be sent as they are, but are immutable, so results land in NumPy's.

mpirun -np 2 python with_jax.py
"""

import jax
import numpy as np
from mpi4py import MPI

import sdmacoll

comm = sdmacoll.Comm(MPI.COMM_WORLD)


def average(array):
    mean = np.empty(array.shape, array.dtype)
    comm.Allreduce(array, mean, sdmacoll.AVG)
    return jax.device_put(mean, array.device)


def loss(parameters, inputs):
    return (parameters["weights"] * inputs).sum()


gradients = jax.grad(loss)({"weights": jax.numpy.ones(4)}, jax.numpy.arange(4.0) * comm.rank)
gradients = jax.tree.map(average, gradients)
assert (gradients["weights"] == np.arange(4) * (comm.size - 1) / 2).all()
if comm.rank == 0:
    print(f"{comm.size} ranks agree: {comm.stats()}")
