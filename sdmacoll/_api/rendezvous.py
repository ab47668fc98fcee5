"""Brings the ranks of an MPI communicator together for set-up."""

from collections.abc import Iterator
from contextlib import contextmanager

from mpi4py import MPI

from .._base.bootstrap import Bootstrap
from .._base.errors import Error
from .._base.installation import launcher_mismatch
from .._core.wait import wait_request


@contextmanager
def rendezvous(comm: MPI.Intracomm, timeout: float | None) -> Iterator[Bootstrap]:
    """Collective. Each set-up has a duplicate of its own, so it meets neither the user's messages
    nor those of a set-up that was given up on, and it keeps none of MPI's few contexts."""
    what = f"sdmacoll's set-up on rank {comm.rank} is waiting for all {comm.size} ranks to join it"
    private, request = MPI.Intracomm(comm).Idup()
    wait_request(request, what, timeout)
    try:
        yield Bootstrap(private, lambda request: wait_request(request, what, timeout))
    finally:
        private.Free()


def check_launcher() -> None:
    if problem := launcher_mismatch(MPI.COMM_WORLD.size, MPI.get_vendor()[0]):
        raise Error(problem)
