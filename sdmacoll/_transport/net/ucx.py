"""Starts UCX, and meets the ranks over it."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from ..._base.bootstrap import Bootstrap
from ..._ucx.context import Context
from ..._ucx.library import NoUcxError, was_in_use
from ..._ucx.options import unless_in_environment
from .networks import UcxNetwork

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
            try:
                context = Context(_FEATURES, unless_in_environment(_DEFAULTS) | _REQUIRED)
            except ValueError as error:  # it lacks an option, ours or the user's
                raise NoUcxError(str(error)) from None
            _networks[os.getpid()] = UcxNetwork(context)
        return _networks[os.getpid()]


def why_it_suits() -> str | None:
    """Where there is no reason, UCX would open ports that the job has not, for a slower network."""
    if was_in_use():
        return "the job's MPI uses it"
    with suppress(OSError, ValueError):
        if any(Path("/sys/class/infiniband").iterdir()):
            context = Context(["rma"], {})  # which has no worker, and so opens no port
            names = context.transports()
            context.close()
            if any(name.startswith(_RDMA_TRANSPORTS) for name in names):
                return "it has an RDMA device"
    return None


def meet_peers(boot: Bootstrap) -> list[int]:
    """Collective: a handle for each rank's process. All raise SetupError if one has no UCX."""
    names = boot.attempt("start UCX", lambda: network().own_name)
    if any(boot.share(not _known.keys() >= set(names))):
        watched, rma = map(boot.share_bytes, network().addresses)
        _known.update(zip(names, map(network().meet, names, watched, rma), strict=True))
    return [_known[name] for name in names]
