"""Sets up the transport between machines, over the network that suits the job."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ..._base import settings
from ..._base.bootstrap import Bootstrap
from ..._base.errors import Error, MismatchError, SetupError
from ..._base.mpi_bootstrap import MpiBootstrap
from ..contract import Transport
from . import mpi, ucx
from .networks import Network
from .transport import NetTransport, release_memory


class Choice(NamedTuple):
    network: Network
    peers: list[int]  # a handle for each rank's process
    reason: str


def choose_network(boot: Bootstrap, demands_ucx: bool) -> Choice:
    """Collective. `demands_ucx` is for transport="ucx"."""
    if not isinstance(boot, MpiBootstrap):
        return _choose_ucx(boot)
    wish = "ucx" if demands_ucx else settings.NETWORK.get()
    wishes, reasons = zip(*boot.share([wish, wish == "auto" and ucx.why_it_suits()]), strict=True)
    for rank, theirs in enumerate(wishes):
        if theirs != wishes[0]:
            raise MismatchError(
                f"ranks disagree on {settings.NETWORK.name}: rank 0 has {wishes[0]} and rank "
                f"{rank} has {theirs}. Give every rank the same."
            )
    release_memory()
    asker = "transport='ucx'" if demands_ucx else f"{settings.NETWORK.name}={wish}"
    reason = f"{asker} asks for it"
    if wish == "auto" and not all(reasons):
        reason = f"rank {reasons.index(None)}'s MPI does not use UCX, and UCX has no RDMA device"
    elif wish != "mpi":
        try:
            peers = ucx.meet_peers(boot)
            return Choice(ucx.network(), peers, reasons[0] or reason)
        except SetupError as error:
            if demands_ucx:
                raise
            if wish == "ucx":
                raise Error(f"{asker} is unusable: {error}. Set it to mpi or auto.") from None
            reason = str(error)
    return Choice(mpi.network(), mpi.meet_peers(boot), reason)


def _choose_ucx(boot: Bootstrap) -> Choice:
    release_memory()
    try:
        if "mpi" in boot.share(settings.NETWORK.get()):
            raise SetupError(f"{settings.NETWORK.name}=mpi rules it out")
        peers = ucx.meet_peers(boot)
    except SetupError as error:
        raise Error(
            f"ranks that no MPI launcher started need UCX between machines, but {error}. Start the "
            "job with mpirun or srun, and call sdmacoll.torch.init_process_group()."
        ) from None
    return Choice(ucx.network(), peers, "no MPI launcher started the job")


def connect(
    boot: Bootstrap, on_node: Transport, choice: Choice, is_off_node: list[bool]
) -> NetTransport:
    return NetTransport(
        choice.network, on_node, choice.peers, is_off_node, fresh_ids(boot), choice.reason
    )


def fresh_ids(boot: Bootstrap) -> Iterator[int]:
    """Collective. Each set-up needs its own, since one that fails uses up more on some ranks."""
    return itertools.count(boot.share(boot.random_id())[0])


def share_window(boot: Bootstrap, transport: NetTransport) -> None:
    """Collective."""
    keys = []

    def expose() -> int:
        address, key = transport.expose_window()
        keys.append(key)
        return address

    release_memory()
    if not transport.network.has_rma:
        boot.share(None)  # after which any rank may write to it
        return
    addresses = boot.attempt("register the window with UCX", expose)
    for peer, key in enumerate(boot.share_bytes(keys[0])):
        transport.learn_window(peer, addresses[peer], key)
