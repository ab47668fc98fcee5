"""A NumPy model of the documented order of reductions, and inputs that show any other order."""

from functools import reduce

import ml_dtypes
import numpy as np
from mpi4py import MPI

import sdmacoll

INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
HALVES = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]
FLOATS = [*HALVES, np.dtype(np.float32), np.dtype(np.float64)]
COMPLEX = [np.dtype(np.complex64), np.dtype(np.complex128)]
BITS = [*INTEGERS, np.dtype(bool)]


def _product(a, b):
    """NumPy may fuse the products of complex numbers with their sums."""
    if a.dtype.kind != "c":
        return a * b
    result = np.empty_like(a)
    result.real = a.real * b.real - a.imag * b.imag
    result.imag = a.imag * b.real + a.real * b.imag
    return result


OPS = {  # the op, how it combines two values, and its types
    "SUM": (MPI.SUM, np.add, INTEGERS + FLOATS + COMPLEX),
    "PROD": (MPI.PROD, _product, INTEGERS + FLOATS + COMPLEX),
    "MIN": (MPI.MIN, np.minimum, BITS + FLOATS),
    "MAX": (MPI.MAX, np.maximum, BITS + FLOATS),
    "LAND": (MPI.LAND, np.logical_and, BITS),
    "LOR": (MPI.LOR, np.logical_or, BITS),
    "LXOR": (MPI.LXOR, np.logical_xor, BITS),
    "BAND": (MPI.BAND, np.bitwise_and, BITS),
    "BOR": (MPI.BOR, np.bitwise_or, BITS),
    "BXOR": (MPI.BXOR, np.bitwise_xor, BITS),
    "AVG": (sdmacoll.AVG, np.add, FLOATS + COMPLEX),
}


def _tree(values, combine):
    extra = len(values) - (1 << len(values).bit_length() - 1)
    values = [combine(*values[at : at + 2]) for at in range(0, 2 * extra, 2)] + values[2 * extra :]
    while len(values) > 1:
        values = [combine(*values[at : at + 2]) for at in range(0, len(values), 2)]
    return values[0]


def reduced(name, inputs, machines=None):
    """`inputs` has each rank's array, and `machines` a label of each rank's machine."""
    combine, dtype = OPS[name][1], inputs[0].dtype
    working = np.float32 if dtype in HALVES else bool if name.startswith("L") else dtype
    groups = {}
    for machine, values in zip(machines or [0] * len(inputs), inputs, strict=True):
        groups.setdefault(machine, []).append(values.astype(working))
    with np.errstate(all="ignore"):
        result = _tree([reduce(combine, group) for group in groups.values()], combine)
        if name == "AVG":
            parts = result.view(result.real.dtype)
            parts /= len(inputs)
        return result.astype(dtype)


def machines_of(comm):
    """A label for each rank's machine. Collective."""
    plain = MPI.Intracomm(comm)
    machine = plain.Split_type(MPI.COMM_TYPE_SHARED)
    labels = plain.allgather(machine.bcast(comm.rank))
    machine.Free()
    return labels


def operands(count, dtype, rank, turn=0):
    """Floats span several binades, so that sums in different orders round differently."""
    generator, dtype = np.random.default_rng([rank, turn]), np.dtype(dtype)
    if dtype in BITS:
        bits = generator.integers(0, 1 << 64, count, np.uint64) * (generator.random(count) < 0.7)
        return bits.astype(dtype)
    parts = generator.standard_normal(count * (1 + (dtype in COMPLEX)))
    parts *= 2.0 ** generator.integers(-3, 3, len(parts))
    return (parts.view(complex) if dtype in COMPLEX else parts).astype(dtype)
