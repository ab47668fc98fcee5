"""Which ranks share a machine."""

from array import array
from collections.abc import Sequence

from mpi4py import MPI

from .bootstrap import ranks_in

Machines = Sequence[Sequence[int]]  # the ranks of each, in order of their lowest


def machines_of(comm: MPI.Intracomm) -> Machines:
    """Collective. It avoids mpi4py's reductions of objects, which duplicate the communicator under
    a lock that all threads share, and so can deadlock."""
    machine = comm.Split_type(MPI.COMM_TYPE_SHARED)
    lowest = array("i", [min(ranks_in(comm, machine))]) * comm.size
    machine.Free()
    comm.Allgather(MPI.IN_PLACE, lowest)
    machines: dict[int, list[int]] = {}
    for rank, first in enumerate(lowest):
        machines.setdefault(first, []).append(rank)
    return list(machines.values())
