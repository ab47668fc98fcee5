"""Streams, graphs and kernels for tests on a GPU, simulated or real."""

from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import sdmacoll
from sdmacoll._gpu.context import this_gpu

from .arrays import xp
from .paths import connect, set_up_gpu

SOURCE = Path(__file__).parents[1] / "native" / "user_kernels.cpp"

both_routes = pytest.mark.parametrize("shared", [False, True], ids=["staged", "push"])


def ready_comm():
    """For a fixture. Its set-up for the GPU is over, so that no call of the test blocks for it."""
    with connect("gpu") as comm:
        set_up_gpu(comm)
        yield comm


@cache
def kernel(name):
    """Loaded now, since loading may wait for the kernels that are running."""
    found = xp.RawKernel(SOURCE.read_text(), name, options=(f"-I{sdmacoll.get_include()}",))
    found.compile()
    return found


def launch(name, stream, *arguments, threads=1):
    with stream:
        kernel(name)((1,), (threads,), arguments)


def new_stream():
    """It is in order with no other, and starts after all the work so far."""
    xp.cuda.Device().synchronize()
    return xp.cuda.Stream(non_blocking=True)


@contextmanager
def gate(stream):
    """Holds the stream up until the block ends, or calls the function that this yields."""
    pinned = this_gpu().take_pinned(8)

    def release():
        np.asarray(pinned.block)[:8] = 1

    launch("gate", stream, np.uint64(pinned.for_kernels))
    try:
        yield release
    finally:
        release()
        _gates.append(pinned)


_gates = []  # their kernels may not have seen the word yet


def captured(stream, calls):
    with stream:
        stream.begin_capture()
        try:
            calls()
        finally:
            graph = stream.end_capture()
    return graph
