"""Starts UCX, and meets the ranks over it. MPI carries the workers' addresses."""

import functools
import os
import threading
from contextlib import suppress
from pathlib import Path

from ..._base.bootstrap import Bootstrap
from ..._ucx.context import Context
from ..._ucx.library import NoUcxError
from .networks import UcxNetwork

# The user's UCX_* and SDMACOLL_UCX_* variables win over these.
_DEFAULTS = {
    "MM_ERROR_HANDLING": "y",  # or endpoints that detect failure cannot use shared memory
    "KEEPALIVE_INTERVAL": "500ms",
    # With cma, a put to a dead process aborts this one. sysv's segments are open to our group.
    "TLS": "^cma,sysv",
    "TCP_CONN_NB": "y",  # or connecting over a cut link blocks, with the net worker's lock held
    "TCP_RX_SEG_SIZE": "264K",  # so that the longest active message takes one system call
}
# A network card's atomics are not atomic with those of the target machine's CPUs.
_REQUIRED = {"ATOMIC_MODE": "cpu"}
_FEATURES = ["tag", "rma", "atomics", "messages", "wakeup"]
_RDMA_TRANSPORTS = ("rc_", "dc_", "ud_", "srd")

_starting = threading.Lock()
_networks: dict[int, UcxNetwork] = {}  # by pid, so that a forked child never takes its parent's
_known: dict[int, int] = {}


def network() -> UcxNetwork:
    """Starts UCX, the first time."""
    with _starting:
        if os.getpid() not in _networks:
            unset = {
                name: value
                for name, value in _DEFAULTS.items()
                if not {f"UCX_{name}", f"SDMACOLL_UCX_{name}"} & os.environ.keys()
            }
            try:
                context = Context(_FEATURES, unset | _REQUIRED)
            except ValueError as error:  # it is too old for one of our options
                raise NoUcxError(str(error)) from None
            _networks[os.getpid()] = UcxNetwork(context)
        return _networks[os.getpid()]


def why_it_suits() -> str | None:
    """Where there is no reason, UCX would open ports that the job has not, for a slower network."""
    if _is_used_by_mpi():
        return "the job's MPI uses it"
    with suppress(OSError, ValueError):
        if any(Path("/sys/class/infiniband").iterdir()):
            context = Context(["rma"], {})  # which has no worker, and so opens no port
            names = context.transports()
            context.close()
            if any(name.startswith(_RDMA_TRANSPORTS) for name in names):
                return "it has an RDMA device"
    return None


@functools.cache
def _is_used_by_mpi() -> bool:
    """MPIs load UCX without using it, but only a UCX that is in use has this thread. It is first
    asked before sdmacoll could have started its own."""
    names = []
    for path in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # the thread has ended
            names.append(path.read_text())
    return "async\n" in names


def meet_peers(boot: Bootstrap) -> list[int]:
    """Collective: a handle for each rank's process. All raise SetupError if one has no UCX."""
    _is_used_by_mpi()
    names = boot.attempt("start UCX", lambda: network().own_name)
    if any(boot.share(not _known.keys() >= set(names))):
        watched, rma = map(boot.share_bytes, network().addresses)
        _known.update(zip(names, map(network().meet, names, watched, rma), strict=True))
    return [_known[name] for name in names]
