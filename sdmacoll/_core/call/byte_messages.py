"""Messages for mpi4py of any number of bytes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

LARGEST_COUNT = 1 << 30  # MPI 3 counts in ints


@contextmanager
def byte_message(memory: Any) -> Iterator[list[Any]]:
    """An mpi4py message for all of `memory`, even if its length does not fit an int."""
    if memory.nbytes <= LARGEST_COUNT:
        yield [memory, memory.nbytes, MPI.BYTE]
        return
    with ExitStack() as stack:
        yield [memory, 1, run_of_bytes(stack, memory.nbytes, 0)]


def run_of_bytes(stack: ExitStack, nbytes: int, offset: int) -> MPI.Datatype:
    """A datatype for any number of bytes at any offset. It lasts as long as `stack`."""
    runs, rest = divmod(nbytes, LARGEST_COUNT)
    run = MPI.BYTE.Create_contiguous(LARGEST_COUNT)
    stack.callback(run.Free)
    places = [offset, offset + runs * LARGEST_COUNT]
    whole = MPI.Datatype.Create_struct([runs, rest], places, [run, MPI.BYTE])
    stack.callback(whole.Commit().Free)
    return whole
