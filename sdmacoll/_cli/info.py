"""The info command: what is usable here, found by trying it between the ranks of this job."""

import os
import platform
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import mpi4py
import numpy as np
from mpi4py import MPI

from .. import __version__
from .._api.comm import Comm
from .._api.rendezvous import check_launcher
from .._base import settings
from .._base.bootstrap import Machines
from .._base.errors import Error
from .._base.mpi_bootstrap import machines_of
from .._base.sizes import format_bytes
from .._gpu.context import this_gpu
from .._memory.processes import HOST
from .._transport.net import ucx
from .._transport.shm.copy import STREAM_TO_SELF, kernels
from .._ucx import abi
from .common import cpu_name, mpi_library, mpi_name, say, say_facts
from .devices import describe_gpu, describe_runtime, gpu_context_of, why_no_gpu

_MOST_LISTED = 16
_THREAD_LEVELS = ("SINGLE", "FUNNELED", "SERIALIZED", "MULTIPLE")


def define(parser: ArgumentParser, name: str) -> None:
    parser.description = (
        "Show the MPI in use, and which transports and engines work. Run it under mpirun, as "
        "your program runs: abilities are tried between the real ranks."
    )


def main(options: Namespace) -> int:
    check_launcher()
    world = MPI.COMM_WORLD
    machines = machines_of(world)
    level = next(n for n in _THREAD_LEVELS if getattr(MPI, f"THREAD_{n}") == MPI.Query_thread())
    say_facts(
        {
            "sdmacoll": f"{__version__} in {Path(__file__).parents[1]}",
            "Python": f"{platform.python_version()}, NumPy {np.__version__}, "
            f"mpi4py {mpi4py.__version__}",
            "MPI": f"{mpi_name()}, THREAD_{level}, {mpi_library() or 'library not found'}",
            "job": f"{world.size} rank(s) on {len(machines)} machine(s)",
            "CPU": f"{cpu_name()}; copy kernels {', '.join(kernels())}; "
            f"only streaming stores from {format_bytes(STREAM_TO_SELF)} of output",
        }
    )
    with Comm(world) as comm:
        connection = comm._connected()
        auto = f"{connection.path}: {connection.describe()}"
    verdicts = {name: _try(name) for name in ("shm", "sdma", "ucx")}
    _say_topology(machines)
    say("\ntransports")
    say_facts({"  auto": f"uses {auto}"} | {f"  {name}": text for name, text in verdicts.items()})
    _say_ucx()
    no_gpu = why_no_gpu()
    say("\nGPUs")
    if no_gpu:
        say(f"  {no_gpu}")
    else:
        say(f"  runtime: {describe_runtime(this_gpu())}")
        for rank, gpu in enumerate(world.allgather(describe_gpu(this_gpu()))):
            say(f"  rank {rank}: {gpu}")
    say("\nengines of the sdma transport")
    software = (
        "usable, on host arrays"
        if verdicts["sdma"].startswith("usable")
        else "not usable: see above"
    )
    say(f"  software: {software}")
    for engine in ("hardware", "stores", "auto"):
        verdict = "not usable: not every rank has a GPU" if no_gpu else _try_engine(engine)
        say(f"  {engine + ':':<10}{verdict}")
    say("\nsettings")
    for setting in settings.ALL:
        say(f"  {setting.name + '=' + setting.text():<27} {setting.meaning}")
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


def _try_engine(engine: str) -> str:
    """Set a communicator up for GPU arrays, as it would be with that setting."""
    setting = settings.ENGINE.text()
    os.environ[settings.ENGINE.name] = engine
    try:
        with warnings.catch_warnings(), Comm(MPI.COMM_WORLD) as comm:
            warnings.simplefilter("ignore")  # the lines above it have the reasons
            if not comm._connected().serves_gpus:
                return f"not usable: {comm._connected().describe()}"
            name = gpu_context_of(comm).name
            return f"uses {name}" if engine == "auto" else "usable, on GPU arrays"
    except (Error, MemoryError) as error:
        return f"not usable: {error}"
    finally:
        os.environ[settings.ENGINE.name] = setting


def _say_topology(machines: Machines) -> None:
    hosts = MPI.COMM_WORLD.allgather(HOST)
    say("\nmachines")
    for ranks in machines[:_MOST_LISTED]:
        say(f"  {hosts[ranks[0]]}: rank(s) {_ranges(ranks)}")
    if len(machines) > _MOST_LISTED:
        say(f"  and {len(machines) - _MOST_LISTED} more")


def _ranges(ranks: Sequence[int]) -> str:
    runs = [
        [rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda p: p[1] - p[0])
    ]
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def _say_ucx() -> None:
    """Once for each answer that ranks give."""
    answers: dict[str, list[int]] = {}
    for rank, answer in enumerate(MPI.COMM_WORLD.allgather(_describe_ucx())):
        answers.setdefault(answer, []).append(rank)
    for answer, ranks in list(answers.items())[:_MOST_LISTED]:
        say(f"\nUCX on rank(s) {_ranges(ranks)}\n{answer}")


def _describe_ucx() -> str:
    try:
        context = ucx.network().context
    except (OSError, MemoryError) as error:
        return f"  not usable: {error}"
    return (
        f"  version:      {'.'.join(map(str, abi.version()))}\n"
        f"  path:         {abi.path()}\n"
        f"  transports:   {', '.join(context.transports())}\n"
        f"  memory types: {', '.join(context.memory_types())}"
    )
