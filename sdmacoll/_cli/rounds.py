"""The allgather and broadcast commands: check every byte over many rounds, then time."""

from argparse import ArgumentParser, Namespace

from mpi4py import MPI

from .._api.comm import Comm
from .._base.sizes import format_bytes
from .common import define_transport, positive, say, say_facts, size
from .devices import LABELS, Cpu, choose_device, define_device
from .operations import OPERATIONS
from .timing import first_error, measure

_SAMPLES = 7


def define(parser: ArgumentParser, name: str) -> None:
    parser.description = (
        f"Run {name} for several rounds with changing data, check every byte on every rank, and "
        "time it beside plain mpi4py."
    )
    parser.set_defaults(operation=name)
    parser.add_argument(
        "chunk",
        metavar="CHUNK",
        nargs="?",
        type=size,
        default=1024,
        help="int32 values from each sending rank, such as 8192, 4k or 1M (default: 1024)",
    )
    parser.add_argument("--rounds", type=positive, default=20, help="rounds to check (default: 20)")
    define_device(parser)
    define_transport(parser)


def main(options: Namespace) -> int:
    nbytes, device = 4 * options.chunk, choose_device(options)
    with Comm(MPI.COMM_WORLD, transport=options.transport) as comm:
        ranks = f"{comm.size} rank{'s' * (comm.size > 1)}"
        say(f"{options.operation} of {options.chunk} int32 ({format_bytes(nbytes)}) on {ranks}")
        say_facts(device.facts(comm))
        errors = MPI.COMM_WORLD.allgather(_first_error(comm, device, options, nbytes))
        if any(errors):
            say("\n".join(f"FAIL: {error}" for error in errors if error))
            return 1
        result = measure(
            comm, device, options.operation, nbytes, _SAMPLES, touch=False, floor=False
        )
    say(f"\n{'':<26}{'route':<8}{'time, us':>12}{'GB/s':>9}{'vs mpi4py':>11}")
    labels = {"mpi": f"mpi4py, {LABELS[device.plain]}"}
    labels |= {name: f"sdmacoll, {LABELS[name]}" for name in device.arrays}
    for name, label in labels.items():
        say(
            f"{label:<26}{result.routes.get(name, ''):<8}{result.seconds[name] * 1e6:>12.2f}"
            f"{result.algorithm_bandwidth(name):>9.3f}{result.ratio(name):>10.2f}x"
        )
    say(f"\nPASS: every rank checked every byte in {options.rounds} rounds on each kind of array")
    return 0


def _first_error(comm: Comm, device: Cpu, options: Namespace, nbytes: int) -> str | None:
    make, kinds = OPERATIONS[options.operation], device.arrays.values()
    errors = [first_error(make(comm, nbytes, kind), options.rounds) for kind in kinds]
    return next(filter(None, errors), None)
