"""Meets the ranks over the job's own MPI.

Messages travel on private communicators that are never freed, since MPI would hand an unread one to
whichever communicator got its context next. Each serves all later ones within its ranks.
"""

import threading
from typing import NamedTuple

from mpi4py import MPI

from ..._base.mpi_bootstrap import MpiBootstrap, ranks_in
from .networks import MpiNetwork


class _Carrier(NamedTuple):
    comm: MPI.Intracomm
    first_name: int  # that of its rank 0, which the others' follow
    peers: list[int]


_starting = threading.Lock()
_networks: list[MpiNetwork] = []
_carriers: list[_Carrier] = []


def network() -> MpiNetwork:
    with _starting:
        if not _networks:
            _networks.append(MpiNetwork())
        return _networks[0]


def meet_peers(boot: MpiBootstrap) -> list[int]:
    """Collective: a handle for each rank's process."""
    fitting = (it for it in _carriers if MPI.UNDEFINED not in ranks_in(it.comm, boot.comm))
    carrier = next(fitting, None)
    offers = boot.share([carrier and carrier.first_name, boot.random_id()])
    if carrier is None or any(name != carrier.first_name for name, _ in offers):
        comm, first = boot.blocking(MPI.Intracomm.Dup), offers[0][1]
        number = network().add_communicator(comm)
        own = first + boot.rank
        peers = [network().meet(first + rank, own, number, rank) for rank in range(boot.size)]
        _carriers.insert(0, carrier := _Carrier(comm, first, peers))
    return [carrier.peers[rank] for rank in ranks_in(carrier.comm, boot.comm)]
