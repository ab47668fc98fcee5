"""A NumPy model of the documented order of reductions, and inputs that show any other order."""

from functools import lru_cache

import numpy as np
from mpi4py import MPI

import sdmacoll

from . import reductions

FLOATS = [dtype for dtype in reductions.DTYPES if dtype.kind in "fV"]
COMPLEX = [dtype for dtype in reductions.DTYPES if dtype.kind == "c"]
OPS = {  # by name: the op, and its types
    name: (
        getattr(MPI, name, sdmacoll.AVG),
        [dtype for dtype in reductions.DTYPES if reductions.is_defined(name, dtype)],
    )
    for name in reductions.OPS
}


def combined(inputs, machines, local_reduce):
    """`inputs` has each rank's value, and `machines` a label of each rank's machine."""
    groups = {}
    for machine, value in zip(machines, inputs, strict=True):
        groups.setdefault(machine, []).append(value)
    level = list(map(local_reduce, groups.values()))
    paired = 2 * (len(level) - (1 << len(level).bit_length() - 1))
    level = [local_reduce(level[at : at + 2]) for at in range(0, paired, 2)] + level[paired:]
    while len(level) > 1:
        level = [local_reduce(level[at : at + 2]) for at in range(0, len(level), 2)]
    return level[0]


def reduced(name, inputs, machines=None):
    def partial(rows):
        return reductions.expected_reduction(name, inputs[0].dtype, rows, to_partials=True)

    total = combined(inputs, machines or [0] * len(inputs), partial)
    return reductions.expected_reduction(name, inputs[0].dtype, [total], ranks=len(inputs))


def machines_of(comm):
    """A label for each rank's machine. Collective."""
    plain = MPI.Intracomm(comm)
    machine = plain.Split_type(MPI.COMM_TYPE_SHARED)
    labels = plain.allgather(machine.bcast(comm.rank))
    machine.Free()
    return labels


@lru_cache(64)
def operands(count, dtype, rank, turn=0):
    """Floats span several binades, so that sums in different orders round differently.

    The array is shared with later callers, so it is read-only.
    """
    generator, dtype = np.random.default_rng([rank, turn]), np.dtype(dtype)
    if dtype.kind in "iub":
        drawn = generator.integers(0, 1 << 64, count, np.uint64) * (generator.random(count) < 0.7)
    else:
        drawn = generator.standard_normal(count * (1 + (dtype in COMPLEX)))
        drawn = np.ldexp(drawn, generator.integers(-3, 3, len(drawn), np.int32))
        drawn = drawn.view(complex) if dtype in COMPLEX else drawn
    result = drawn.astype(dtype)
    result.flags.writeable = False
    return result
