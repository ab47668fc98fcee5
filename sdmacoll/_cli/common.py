"""Arguments and output that the commands share."""

import os
import platform
import re
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

from mpi4py import MPI

from .._api.comm import Comm
from .._api.connection import TRANSPORTS
from .._base.sizes import parse_size
from .._memory.processes import HOST


def size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def positive(text: str) -> int:
    if (number := size(text)) < 1:
        raise ArgumentTypeError(f"{text} is too few: give 1 or more")
    return number


def define_transport(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--transport",
        choices=TRANSPORTS,
        default="auto",
        help="what moves the bytes (default: auto)",
    )


def say(text: str = "") -> None:
    """Print on rank 0."""
    if MPI.COMM_WORLD.rank == 0:
        print(text, flush=True)


def mpi_name() -> str:
    vendor, version = MPI.get_vendor()
    return f"{vendor} {'.'.join(map(str, version))}"


def mpi_library() -> str | None:
    maps = Path("/proc/self/maps").read_text()
    found = re.search(r"/\S*/libmpi(ch|_abi|_cray|_gnu\w*)?\.so\S*", maps)
    return found[0] if found else None


def cpu_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def describe_run(comm: Comm) -> dict[str, str]:
    """What ran on what."""
    connection = comm._connected()
    facts = {
        "transport": f"{connection.path}, {connection.describe()}",
        "MPI": mpi_name(),
        "machine": f"{cpu_name()}, {os.cpu_count()} CPUs",
    }
    if len(hosts := set(comm.allgather(HOST))) > 1:
        facts["machine"] += f", and {len(hosts) - 1} more host(s)"
    if connection.queues.machine.oversubscribed:
        facts["note"] = "ranks outnumber CPUs, so these times include waiting for the scheduler"
    return facts


def say_facts(facts: dict[str, str]) -> None:
    for label, fact in facts.items():
        say(f"{label + ':':<11}{fact}")
