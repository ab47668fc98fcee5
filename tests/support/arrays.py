"""The arrays of the multi-rank suite: NumPy's, or CuPy's when SUITE_DEVICE is "gpu".

Tests only index and assign these. They compute on `host()` copies, so the simulated CuPy serves.
"""

import ctypes
import os
from contextlib import nullcontext

import numpy as np
from mpi4py import MPI

import sdmacoll

from . import data

GUARD = 64
FILLER = 0xA5
DEVICE = os.environ.get("SUITE_DEVICE", "cpu")
ON_GPU = DEVICE == "gpu"

if ON_GPU:
    import cupy as xp

    ORDINAL = MPI.COMM_WORLD.rank % xp.cuda.runtime.getDeviceCount()
    xp.cuda.Device(ORDINAL).use()
else:
    xp = np


def own_device():
    """A new thread starts on GPU 0."""
    return xp.cuda.Device(ORDINAL) if ON_GPU else nullcontext()


def sized(on_host, on_gpu):
    """A size or a repeat count, which is smaller where each call costs more."""
    return on_gpu if ON_GPU else on_host


def place(array):
    with own_device():
        return xp.asarray(array)


def host(array):
    if isinstance(array, list):
        return list(map(host, array))
    return array.get() if hasattr(array, "get") else array


def same(first, second):
    return np.array_equal(host(first), host(second))


def zeros(shape, dtype=float, shared=False):
    with own_device():
        return sdmacoll.zeros(shape, dtype, device=DEVICE) if shared else xp.zeros(shape, dtype)


def empty(shape, dtype=float, shared=False):
    with own_device():
        return sdmacoll.empty(shape, dtype, device=DEVICE) if shared else xp.empty(shape, dtype)


def address(array):
    return array.data.ptr if ON_GPU else array.ctypes.data


def block(nbytes, rank, turn=0):
    return place(data.block(nbytes, rank, turn))


def values(count, rank, turn=0, dtype="int32"):
    return place(data.values(count, rank, turn, dtype))


def gathered(make, count, size, turn=0):
    """On the host."""
    return data.gathered(getattr(data, make.__name__), count, size, turn)


class Guarded:
    """`bytes` starts `shift` bytes past an aligned address."""

    def __init__(self, nbytes, shared=False, shift=0):
        self.whole = empty(nbytes + 2 * GUARD + shift, np.uint8, shared)
        self.whole[:] = FILLER
        self.start = GUARD + shift
        self.bytes = self.whole[self.start : self.start + nbytes]

    def holds(self, expected):
        before, inside, after = np.split(host(self.whole), [self.start, len(self.whole) - GUARD])
        return same(inside, expected) and (before == FILLER).all() and (after == FILLER).all()


class Tensor:
    """Exports its memory through DLPack alone."""

    def __init__(self, data):
        self.data = data

    def __dlpack_device__(self):
        return self.data.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.data.__dlpack__(**options)


class Bfloat16Tensor(Tensor):
    """Says that its 16-bit items are bfloat16, as torch does."""

    def __dlpack__(self, stream=None, **options):
        capsule = self.data.__dlpack__(stream=stream)
        pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_uint8.from_address(tensor + 20).value = 4  # dtype.code = kDLBfloat
        return capsule
