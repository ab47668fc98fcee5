"""Trains a network of two layers. Each rank has its own batches, and the gradients are summed.

mpirun -np 2 python trainer.py [BATCH [STEPS]]
"""

import sys

import numpy as np
from mpi4py import MPI

INPUTS, HIDDEN = 128, 256

comm = MPI.COMM_WORLD
batch, steps = [*map(int, sys.argv[1:]), *[16, 100][len(sys.argv) - 1 :]]
rng = np.random.default_rng(comm.rank)
layers = comm.bcast([rng.normal(0, 0.1, shape) for shape in [(INPUTS, HIDDEN), (HIDDEN, 1)]])
inputs = rng.normal(size=(8, batch, INPUTS))
targets = np.sin(inputs[..., :1])

for step in range(steps):
    x, y = inputs[step % 8], targets[step % 8]
    hidden = np.tanh(x @ layers[0])
    error = (hidden @ layers[1] - y) / (batch * comm.size)
    gradients = [x.T @ (error * layers[1].T * (1 - hidden**2)), hidden.T @ error]
    for layer, gradient in zip(layers, gradients, strict=True):
        layer -= 0.002 * comm.allreduce(gradient)
    loss = comm.allreduce(float(np.sum(error**2))) * batch * comm.size

if comm.rank == 0:
    print(f"loss {loss:.9e}")
