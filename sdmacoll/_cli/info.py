"""The info command: what is usable here, found by trying it between the ranks of this job."""

import platform
import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

import mpi4py
import numpy as np
from mpi4py import MPI

from .. import __version__
from .._api.comm import Comm
from .._api.connection import NO_UCX
from .._api.rendezvous import check_launcher
from .._base import settings
from .._base.errors import Error
from .._base.sizes import format_bytes
from .._transport.shm.copy import STREAM_TO_PEERS, kernels
from .common import cpu_name, mpi_name, say, say_facts

_THREAD_LEVELS = ("SINGLE", "FUNNELED", "SERIALIZED", "MULTIPLE")
_NO_GPU_SUPPORT = "not usable: this version of sdmacoll has no GPU runtime support"


def define(parser: ArgumentParser, name: str) -> None:
    parser.description = (
        "Show the MPI in use, and which transports and engines work. Run it under mpirun, as "
        "your program runs: abilities are tried between the real ranks."
    )


def main(options: Namespace) -> int:
    check_launcher()
    world = MPI.COMM_WORLD
    machines = len(set(world.allgather(_first_rank_here())))
    level = next(n for n in _THREAD_LEVELS if getattr(MPI, f"THREAD_{n}") == MPI.Query_thread())
    say_facts(
        {
            "sdmacoll": f"{__version__} in {Path(__file__).parents[1]}",
            "Python": f"{platform.python_version()}, NumPy {np.__version__}, "
            f"mpi4py {mpi4py.__version__}",
            "MPI": f"{mpi_name()}, THREAD_{level}, {_mpi_library()}",
            "job": f"{world.size} rank(s) on {machines} machine(s)",
            "CPU": f"{cpu_name()}; copy kernels {', '.join(kernels())}; "
            f"streaming stores from {format_bytes(STREAM_TO_PEERS)} of output",
        }
    )
    with Comm(world) as comm:
        connection = comm._connected()
        auto = connection.path if connection.lanes else f"MPI, as {connection.describe()}"
    shm, sdma = _try("shm"), _try("sdma")
    say("\ntransports")
    say_facts(
        {"  auto": f"uses {auto}", "  shm": shm, "  sdma": sdma, "  ucx": f"not usable: {NO_UCX}"}
    )
    say("\nengines of the sdma transport")
    software = "usable, on host arrays" if sdma.startswith("usable") else "not usable: see above"
    say(f"  software: {software}\n  hardware: {_NO_GPU_SUPPORT}\n  proxy:    {_NO_GPU_SUPPORT}")
    say("\nsettings")
    for setting in settings.ALL:
        say(f"  {setting.name + '=' + setting.text():<24}{setting.meaning}")
    if world.size == 1:
        say("\nWith one rank, nothing was tried between processes. Run this under mpirun -np 2.")
    return 0


def _try(transport: str) -> str:
    try:
        with Comm(MPI.COMM_WORLD, transport=transport) as comm:
            comm.Barrier()
            return f"usable: {comm._connected().describe()}"
    except Error as error:
        return f"not usable: {error}"


def _first_rank_here() -> int:
    machine = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    first: int = machine.bcast(MPI.COMM_WORLD.rank)
    machine.Free()
    return first


def _mpi_library() -> str:
    found = re.search(r"/\S*/libmpi(ch|_abi|_cray)?\.so\S*", Path("/proc/self/maps").read_text())
    return found[0] if found else "library not found"
