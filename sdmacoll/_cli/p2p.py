"""The p2p command: check put_signal and wait_signal over many rounds, then time a ping-pong."""

from argparse import ArgumentParser, Namespace

from mpi4py import MPI

from .._api.comm import Comm
from .._base.sizes import format_bytes
from .common import define_transport, positive, say, say_facts, size
from .devices import LABELS, choose_device, define_device
from .exchanges import Messages, PutSignal
from .timing import first_error, measure

_SAMPLES = 7


def define(parser: ArgumentParser, name: str) -> None:
    parser.description = (
        "Pass changing data between pairs of ranks, by put_signal and wait_signal and by "
        "comm.p2p, check every byte, and time a ping-pong beside plain mpi4py."
    )
    parser.add_argument(
        "bytes",
        metavar="BYTES",
        nargs="?",
        type=size,
        default=4096,
        help="bytes in a message, such as 8, 4k or 1M (default: 4k)",
    )
    parser.add_argument("--rounds", type=positive, default=20, help="rounds to check (default: 20)")
    define_device(parser)
    define_transport(parser)


def main(options: Namespace) -> int:
    if MPI.COMM_WORLD.size < 2:
        raise ValueError("a ping-pong needs two ranks: start it with mpirun -np 2")
    device = choose_device(options)
    plain, shared = device.arrays
    with Comm(MPI.COMM_WORLD, transport=options.transport) as comm:
        say(f"ping-pong of {format_bytes(options.bytes)} in {comm.size // 2} pair(s) of ranks")
        say_facts(device.facts(comm))
        found = [
            first_error(make(comm, options.bytes, device.arrays[plain]), options.rounds)
            for make in (PutSignal, Messages)
        ]
        errors = MPI.COMM_WORLD.allgather(found[0] or found[1])
        if any(errors):
            say("\n".join(f"FAIL: {error}" for error in errors if error))
            return 1
        results = {
            operation: measure(
                comm, device, operation, options.bytes, _SAMPLES, touch=False, floor=False
            )
            for operation in ("put_signal", "p2p")
        }
    say(f"\n{'':<31}{'one way, us':>12}{'GB/s':>9}{'vs mpi4py':>11}")
    for operation, name, label in (
        ("put_signal", "mpi", "mpi4py, Win.Put and a flag"),
        ("put_signal", plain, "sdmacoll, put_signal"),
        ("p2p", "mpi", "mpi4py, Send and Recv"),
        ("p2p", plain, "sdmacoll, p2p"),
        ("p2p", shared, f"sdmacoll, p2p, {LABELS[shared]}"),
    ):
        result = results[operation]
        say(
            f"{label:<31}{result.seconds[name] * 1e6:>12.2f}"
            f"{result.algorithm_bandwidth(name):>9.3f}{result.ratio(name):>10.2f}x"
        )
    say(f"\nPASS: every paired rank checked every byte in {options.rounds} rounds of each kind")
    return 0
