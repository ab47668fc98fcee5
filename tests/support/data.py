"""Test data that depends on rank, index and round, in buffers with guard bytes around them."""

import numpy as np

import sdmacoll

GUARD = 64
FILLER = 0xA5


def block(nbytes, rank, turn=0):
    return np.random.default_rng([rank, turn]).integers(0, 256, nbytes, np.uint8)


def values(count, rank, turn=0, dtype="int32"):
    return (np.arange(count) * 7 + rank * 100_003 + turn * 1009 + 1).astype(dtype)


def gathered(make, count, size, turn=0):
    return np.concatenate([make(count, rank, turn) for rank in range(size)])


class Guarded:
    """`bytes` starts `shift` bytes past an aligned address."""

    def __init__(self, nbytes, shared=False, shift=0):
        self.whole = (sdmacoll.empty if shared else np.empty)(nbytes + 2 * GUARD + shift, np.uint8)
        self.whole[:] = FILLER
        self.start = GUARD + shift
        self.bytes = self.whole[self.start : self.start + nbytes]

    def holds(self, expected):
        around = self.whole[: self.start], self.whole[-GUARD:]
        return np.array_equal(self.bytes, expected) and all((g == FILLER).all() for g in around)
