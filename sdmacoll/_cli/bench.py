"""The bench command: a sweep of sizes for each operation."""

import importlib.util
import os
import socket
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from pathlib import Path

from mpi4py import MPI

from .._api.comm import Comm
from .._base.sizes import format_bytes
from . import report
from .arrivals import Arrival
from .common import define_transport, describe_run, positive, say, say_facts, size
from .devices import choose_device, define_device
from .everyday import time_cases
from .operations import OPERATIONS, PAIRED
from .timing import measure

_SIZES = "8,64,512,4k,16k,64k,256k,1M,4M,16M,64M"
_LATENESS = "0.1,2,20"
_STDOUT = Path("-")
_EVERYDAY = "everyday"


def define(parser: ArgumentParser, name: str) -> None:
    parser.description = (
        "Time each operation over a range of sizes, interleaved with plain mpi4py and with a "
        "local copy. A time is the slowest rank's, and every timed result is checked."
    )
    parser.add_argument(
        "operations",
        metavar="OPERATION",
        nargs="*",
        type=_operation,
        help=f"any of {', '.join(OPERATIONS)} (default: all); or alone, everyday, for the calls "
        "that most programs make, or echo, without mpirun",
    )
    parser.add_argument(
        "--sizes", type=_sizes, default=_SIZES, help=f"bytes per rank (default: {_SIZES})"
    )
    parser.add_argument(
        "--samples", type=positive, default=11, help="samples for each median (default: 11)"
    )
    parser.add_argument(
        "--touch", action="store_true", help="rewrite the input and read the output in each round"
    )
    parser.add_argument(
        "--late",
        metavar="MS",
        nargs="?",
        const=_LATENESS,
        default=[],
        type=_lateness,
        help=f"time single calls, to which ranks take turns to come late (default MS: {_LATENESS})",
    )
    parser.add_argument(
        "--cold", action="store_true", help="time single calls, and evict the caches before each"
    )
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        choices=["numpy", "floor"],
        help="do not time sdmacoll on NumPy arrays, or the local copy; it may be repeated",
    )
    parser.add_argument(
        "--json",
        metavar="FILE",
        nargs="?",
        const=_STDOUT,
        type=_output,
        help="write the results as JSON; without FILE, to standard output in place of the table",
    )
    parser.add_argument(
        "--plot",
        metavar="FILE",
        nargs="?",
        const="bench.png",
        type=_picture,
        help="draw the results as .png, .svg or .pdf (default FILE: bench.png)",
    )
    define_device(parser)
    define_transport(parser)


def main(options: Namespace) -> int:
    show = options.json != _STDOUT
    if _EVERYDAY in options.operations:
        return _everyday(options, show)
    possible = [name for name in OPERATIONS if name not in PAIRED or MPI.COMM_WORLD.size > 1]
    for operation in options.operations:
        if operation not in possible:
            raise ValueError(f"{operation} needs two ranks: start it with mpirun -np 2")
    arrivals: list[Arrival | None] = [*options.late, *[Arrival(is_cold=True)] * options.cold]
    if arrivals and (options.touch or options.plot):
        raise ValueError("--touch and --plot are for hot loops: leave out --late and --cold")
    if arrivals and len(set(MPI.COMM_WORLD.allgather(socket.gethostname()))) > 1:
        raise ValueError("--late and --cold compare the ranks' clocks: run them on one machine")
    cases = [
        (operation, arrival, nbytes)
        for operation in dict.fromkeys(options.operations or possible)
        for arrival in arrivals or [None]
        for nbytes in ([0] if operation == "barrier" else options.sizes)
    ]
    results = []
    device = choose_device(options, with_vendor=True)
    if "numpy" in options.skip:
        device.arrays.pop("numpy", None)
    floor = "floor" not in options.skip
    with Comm(MPI.COMM_WORLD, transport=options.transport) as comm:
        touch = "with --touch" if options.touch else "without --touch"
        method = f"{comm.size} ranks, medians of {options.samples} interleaved samples, {touch}"
        facts = device.facts(comm) | {"method": method}
        if show:
            say_facts(facts)
        for index, (operation, arrival, nbytes) in enumerate(cases):
            _progress(f"[{index + 1}/{len(cases)}] {operation} {format_bytes(nbytes)}", show)
            result = measure(
                comm, device, operation, nbytes, options.samples, options.touch, floor, arrival
            )
            _progress("", show)
            if show and (index == 0 or cases[index - 1][:2] != (operation, arrival)):
                say(report.heading(result))
            if show:
                say(report.row(result))
            results.append(result)
    if MPI.COMM_WORLD.rank != 0:
        return 0
    if options.json:
        text = report.as_json(facts, MPI.COMM_WORLD.size, options.touch, results)
        (options.json.write_text if show else sys.stdout.write)(text)
    if options.plot:
        from .plot import draw

        draw(options.plot, facts, results)
    return 0


def _everyday(options: Namespace, show: bool) -> int:
    if options.operations[1:] or options.late or options.cold or options.touch or options.plot:
        raise ValueError("everyday runs alone, and takes only --samples, --json and --transport")
    with Comm(MPI.COMM_WORLD, transport=options.transport) as comm:
        method = f"{comm.size} ranks, medians of {options.samples} interleaved samples"
        facts, timings = describe_run(comm) | {"method": method}, []
        if show:
            say_facts(facts)
            say(report.EVERYDAY_HEADING)
        for timing in time_cases(comm, options.samples):
            timings.append(timing)
            if show:
                say(report.everyday_row(timing))
    if options.json and MPI.COMM_WORLD.rank == 0:
        text = report.everyday_json(facts, MPI.COMM_WORLD.size, timings)
        (options.json.write_text if show else sys.stdout.write)(text)
    return 0


def _progress(text: str, table_is_shown: bool) -> None:
    """Under mpirun there is seldom a terminal; the table's rows then show the progress."""
    if MPI.COMM_WORLD.rank != 0:
        return
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
    elif text and not table_is_shown:
        print(text, file=sys.stderr, flush=True)


def _operation(text: str) -> str:
    name = "broadcast" if text.lower() == "bcast" else text.lower()
    if name not in (*OPERATIONS, _EVERYDAY):
        raise ArgumentTypeError(f"{text!r} is not one of {', '.join(OPERATIONS)}, {_EVERYDAY}")
    return name


def _sizes(text: str) -> list[int]:
    return [size(item) for item in text.split(",")]


def _lateness(text: str) -> list[Arrival]:
    with suppress(ValueError):
        if all(0 < float(item) <= 1000 for item in text.split(",")):
            return [Arrival(float(item) / 1e3) for item in text.split(",")]
    raise ArgumentTypeError(f"{text!r} is not milliseconds up to 1000, such as {_LATENESS}")


def _output(text: str) -> Path:
    """Checked now, so that a long run does not end with nowhere to write."""
    if text.lower() in (*OPERATIONS, "bcast", _EVERYDAY):
        raise ArgumentTypeError(f"{text} is an operation, not a file: put it before the options")
    path = Path(text)
    target = path if path.exists() else path.parent
    if path != _STDOUT and (path.is_dir() or not os.access(target, os.W_OK)):
        raise ArgumentTypeError(f"cannot write to {text}; name a file in a writable directory")
    return path


def _picture(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ArgumentTypeError(f"{text} must end in .png, .svg or .pdf")
    if importlib.util.find_spec("matplotlib") is None:
        raise ArgumentTypeError(
            f"needs matplotlib: run `{sys.executable} -m pip install matplotlib`"
        )
    return _output(text)
