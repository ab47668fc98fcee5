"""Sets up the ucx transport. MPI carries the workers' addresses and the windows' keys."""

import itertools
import os
import secrets
import threading
from collections.abc import Iterator

from ..._base.bootstrap import Bootstrap
from ..._ucx.context import Context
from ..._ucx.library import NoUcxError
from ..contract import Transport
from .transport import Network, UcxTransport, release_memory

# The user's UCX_* and SDMACOLL_UCX_* variables win over these.
_DEFAULTS = {
    "MM_ERROR_HANDLING": "y",  # or endpoints that detect failure cannot use shared memory
    "KEEPALIVE_INTERVAL": "500ms",
    # With cma, a put to a dead process aborts this one. sysv's segments are open to our group.
    "TLS": "^cma,sysv",
    "TCP_CONN_NB": "y",  # or connecting over a cut link blocks, with the wire's lock held
    "TCP_RX_SEG_SIZE": "264K",  # so that the longest parcel takes one system call
}
# A network card's atomics are not atomic with those of the target machine's CPUs.
_REQUIRED = {"ATOMIC_MODE": "cpu"}

_starting = threading.Lock()
_networks: dict[int, Network] = {}  # by pid, so that a forked child never takes its parent's
_known: dict[int, int] = {}


def network() -> Network:
    """Starts UCX, the first time."""
    with _starting:
        if os.getpid() not in _networks:
            unset = {
                name: value
                for name, value in _DEFAULTS.items()
                if not {f"UCX_{name}", f"SDMACOLL_UCX_{name}"} & os.environ.keys()
            }
            try:
                context = Context(["rma", "atomics", "messages", "wakeup"], unset | _REQUIRED)
            except ValueError as error:  # it is too old for one of our options
                raise NoUcxError(str(error)) from None
            _networks[os.getpid()] = Network(context)
        return _networks[os.getpid()]


def reaches_gpu_memory(vendor: str) -> bool:
    return {"amd": "rocm", "nvidia": "cuda"}[vendor] in network().context.memory_types()


def meet_peers(boot: Bootstrap) -> list[int]:
    """Collective: a handle for each rank's process. All raise SetupError if one has no UCX."""
    names = boot.attempt("start UCX", lambda: network().name)
    if any(boot.share(not _known.keys() >= set(names))):
        watched, rma = map(boot.share_bytes, network().addresses)
        _known.update(zip(names, map(network().meet, names, watched, rma), strict=True))
    release_memory()
    return [_known[name] for name in names]


def connect(boot: Bootstrap, near: Transport, peers: list[int], is_far: list[bool]) -> UcxTransport:
    return UcxTransport(network(), near, peers, is_far, fresh_ids(boot))


def fresh_ids(boot: Bootstrap) -> Iterator[int]:
    """Collective. Each set-up needs its own, since one that fails uses up more on some ranks."""
    return itertools.count(boot.share(secrets.randbits(62))[0])


def share_window(boot: Bootstrap, transport: UcxTransport) -> None:
    """Collective."""
    keys = []

    def expose() -> int:
        address, key = transport.expose_window()
        keys.append(key)
        return address

    release_memory()
    addresses = boot.attempt("register the window with UCX", expose)
    for peer, key in enumerate(boot.share_bytes(keys[0])):
        transport.learn_window(peer, addresses[peer], key)
