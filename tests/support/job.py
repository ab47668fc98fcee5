"""For the programs in tests/jobs."""

import os

from mpi4py import MPI

_RANK = MPI.COMM_WORLD.rank  # which cannot be asked after MPI.Finalize


def report(text):
    """In one write, since ranks share the stream. `launch.reports` finds it."""
    os.write(1, f"rank {_RANK}: {text}\n".encode())
