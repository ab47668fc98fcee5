"""The other processes of this machine. Communicators share them, and their mapped heaps."""

import os
import secrets
import socket
from dataclasses import dataclass

from .._base.bootstrap import Bootstrap
from .._base.topology import Place, own_place
from .arenas import Arenas, own_heap
from .handover import hand_over

_OWN_NAME = secrets.token_hex(8)  # pids repeat across namespaces
HOST = socket.gethostname()


@dataclass(frozen=True)
class Process:
    name: str
    pid: int  # in our namespace, or 0 if it has none there
    heap: Arenas | None  # None if it shares no memory with us
    host: str = HOST
    place: Place = ()


@dataclass
class Machine:
    """The ranks of a communicator as this machine sees them, and how this one waits for them."""

    rank: int
    processes: list[Process]
    oversubscribed: bool  # they outnumber their CPUs
    timeout: float | None

    def on_node_ranks(self) -> list[int]:
        return [rank for rank, process in enumerate(self.processes) if process.heap]


_known: dict[str, Process] = {}


def name_processes(boot: Bootstrap) -> list[Process]:
    """Collective: each rank's process, as one that shares no memory with us."""
    return [Process("", pid, None, host) for pid, host in boot.share([os.getpid(), HOST])]


def meet_processes(boot: Bootstrap) -> list[Process]:
    """Collective: the process of each rank."""

    def introduce() -> tuple[str, Place]:
        _known.setdefault(_OWN_NAME, Process(_OWN_NAME, os.getpid(), own_heap(), HOST, own_place()))
        return _OWN_NAME, own_place()

    names, places = zip(*boot.attempt("create a memory file", introduce), strict=True)
    if any(boot.share(not _known.keys() >= set(names))):
        known = {rank for rank, name in enumerate(names) if name in _known}
        for rank, (file, pid) in hand_over(boot, lambda: own_heap().file, known).items():
            process = Process(names[rank], pid, Arenas(file), HOST, tuple(places[rank]))
            _known.setdefault(names[rank], process)
    return [_known[name] for name in names]
