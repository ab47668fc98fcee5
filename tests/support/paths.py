"""The configurations that the multi-rank suite runs over, and checks of the path taken."""

import os
from contextlib import contextmanager
from unittest import mock

from mpi4py import MPI

import sdmacoll
from sdmacoll._api import connection
from sdmacoll._transport.sdma.transport import packets_executed

# "staged" is shm without process_vm_readv. "mpi" is what a communicator across machines uses.
OWN_PATHS = ["shm", "staged", "sdma"]
PATHS = [*OWN_PATHS, "mpi"]


@contextmanager
def configured(path):
    """Communicators made inside take `path`, given the transport that this yields."""
    with (
        mock.patch.dict(os.environ, SDMACOLL_CMA="0" if path == "staged" else "1"),
        mock.patch.object(connection, "is_on_one_machine", return_value=path != "mpi"),
    ):
        yield {"staged": "shm", "mpi": "auto"}.get(path, path)


def connect(path, timeout=None):
    with configured(path) as transport:
        return sdmacoll.Comm(MPI.COMM_WORLD, timeout=timeout, transport=transport)


def counter_of(path):
    return "shm" if path == "staged" else path


def only(path, calls):
    return {"shm": 0, "sdma": 0, "ucx": 0, "mpi": 0} | {counter_of(path): calls}


def effective(path, comm):
    """Where the kernel denies process_vm_readv, "shm" behaves as "staged"."""
    return "staged" if path == "shm" and "staging" in comm._connected().describe() else path


@contextmanager
def takes_route(comm, route):
    """The block makes one call. `route` is None for MPI."""
    calls = comm._connected().calls
    before, packets = calls.routes(), packets_executed()["atomic"]
    yield
    taken = [name for name, count in calls.routes().items() if count != before[name]]
    assert taken == ([route] if route else [])
    used_engine = packets_executed()["atomic"] > packets
    assert used_engine == (comm._connected().path == "sdma" and route != "eager")
