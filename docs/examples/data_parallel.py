"""Data-parallel training of a small network: mpirun -np 4 python data_parallel.py"""

import numpy as np
from mpi4py import MPI

import sdmacoll

comm = sdmacoll.Comm(MPI.COMM_WORLD)  # was: comm = MPI.COMM_WORLD

SAMPLES, FEATURES, HIDDEN, STEPS, RATE = 240, 8, 160, 100, 0.05

generator = np.random.default_rng(0)
inputs = generator.standard_normal((SAMPLES, FEATURES))
targets = np.sin(inputs[:, 0]) + inputs[:, 1] / 2
initial = generator.standard_normal((FEATURES + 1, HIDDEN)) / 8  # the last row is the second layer


def train(x, y, add_up):
    """Gradient descent on one share of the samples. `add_up` sums over all shares, in place."""
    weights = initial.copy()
    for _ in range(STEPS):
        hidden = np.tanh(x @ weights[:-1])
        error = hidden @ weights[-1] - y
        before = np.outer(error, weights[-1]) * (1 - hidden**2)
        gradient = np.vstack([x.T @ before, error @ hidden]) / SAMPLES
        add_up(gradient)
        weights -= RATE * gradient
    return weights


def loss(weights):
    return np.mean((np.tanh(inputs @ weights[:-1]) @ weights[-1] - targets) ** 2)


share = slice(comm.rank, None, comm.size)
trained = train(inputs[share], targets[share], lambda grad: comm.Allreduce(MPI.IN_PLACE, grad))

alone = train(inputs, targets, lambda grad: None)
assert np.allclose(trained, alone, rtol=0, atol=1e-12)
assert loss(trained) < loss(initial) / 4
if comm.rank == 0:
    print(f"loss {loss(initial):.3f} to {loss(trained):.3f}, as in one process")
    if hasattr(comm, "stats"):
        print(f"calls by path: {comm.stats()}")
