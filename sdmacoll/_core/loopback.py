"""A private communicator of this process alone."""

import functools

from mpi4py import MPI

_UNUSED_TAG = 1


@functools.cache
def loopback() -> MPI.Intracomm:
    return MPI.COMM_SELF.Dup()


def poke_mpi() -> None:
    """Let MPI progress: a peer may be stuck in an MPI call that needs us, before it joins ours."""
    if not MPI.Is_finalized():
        loopback().Iprobe(tag=_UNUSED_TAG)
