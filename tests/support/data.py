"""Test data that depends on rank, index and round."""

import numpy as np


def block(nbytes, rank, turn=0):
    return np.random.default_rng([rank, turn]).integers(0, 256, nbytes, np.uint8)


def values(count, rank, turn=0, dtype="int32"):
    return (np.arange(count) * 7 + rank * 100_003 + turn * 1009 + 1).astype(dtype)


def gathered(make, count, size, turn=0):
    return np.concatenate([make(count, rank, turn) for rank in range(size)])
