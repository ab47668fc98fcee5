"""The `bench echo` command: round trips between two processes over sdmacoll.ucx, without MPI."""

import os
import select
import signal
import statistics
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from .._base.sizes import format_bytes, parse_size
from .._ucx import abi

MODES = ("thread", "blocking", "polling")

_SAMPLE_SECONDS = 0.1
_PATIENCE_SECONDS = 120


class Pair:
    """A server and a client, which are stopped between samples, since some modes spin."""

    def __init__(self, stack: ExitStack, command: Sequence[str], env: Mapping[str, str]) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        arguments = list(command)
        for _ in ("server", "client"):
            process = subprocess.Popen(
                arguments,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, "UCX_LOG_FILE": "stderr", "OPENBLAS_NUM_THREADS": "1", **env},
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            self._processes.append(process)
            arguments = [*arguments, self._answer()]
        self._signal(signal.SIGSTOP)

    def round_trip(self, nbytes: int, rounds: int) -> float:
        orders = self._processes[-1].stdin
        assert orders
        with self._running():
            orders.write(f"{nbytes} {rounds}\n".encode())
            return float(self._answer())

    @contextmanager
    def _running(self) -> Iterator[None]:
        self._signal(signal.SIGCONT)
        yield
        self._signal(signal.SIGSTOP)

    def _signal(self, number: int) -> None:
        for process in self._processes:
            process.send_signal(number)

    def _answer(self) -> str:
        process = self._processes[-1]
        assert process.stdout
        answered = select.select([process.stdout], [], [], _PATIENCE_SECONDS)[0]
        if not answered or not (line := process.stdout.readline()):
            raise ChildProcessError(f"{process.args!r} gave no answer")
        return line.decode().strip()


def our_command(mode: str) -> list[str]:
    return [sys.executable, "-m", f"{__package__}.echo_peer", "sdmacoll.ucx", mode]


def medians(pairs: Mapping[str, Pair], nbytes: int, samples: int) -> dict[str, float]:
    """Seconds for a round trip, from samples that take turns."""
    rounds = {
        name: max(2, int(_SAMPLE_SECONDS / pair.round_trip(nbytes, 20 if nbytes < 1 << 20 else 1)))
        for name, pair in pairs.items()
    }
    times = [
        {name: pair.round_trip(nbytes, rounds[name]) for name, pair in pairs.items()}
        for _ in range(samples)
    ]
    return {name: statistics.median(sample[name] for sample in times) for name in pairs}


def parse(parser: ArgumentParser, arguments: Sequence[str], sizes: str) -> Namespace:
    parser.add_argument("--sizes", default=sizes, help=f"bytes in a message (default: {sizes})")
    parser.add_argument("--samples", type=int, default=11, help="for each median (default: 11)")
    options = parser.parse_args(arguments)
    try:
        options.sizes = [parse_size(item) for item in options.sizes.split(",")]
    except ValueError as error:
        parser.error(str(error))
    if options.samples < 1:
        parser.error(f"{options.samples} samples are too few: give 1 or more")
    return options


def main(arguments: Sequence[str]) -> None:
    parser = ArgumentParser(
        prog="python -m sdmacoll.bench echo",
        description="Time an echo between two processes on this machine, in each progress mode of "
        "sdmacoll.ucx. Start it without mpirun. Every sample's data is checked.",
    )
    options = parse(parser, arguments, "8,4k,64k,1M,64M")
    try:
        print(f"UCX {'.'.join(map(str, abi.version()))}, {abi.path()}")
        print(f"microseconds for a round trip, medians of {options.samples} interleaved samples")
        print("".join(f"{title:>12}" for title in ("size", *MODES)), flush=True)
        with ExitStack() as stack:
            pairs = {mode: Pair(stack, our_command(mode), {}) for mode in MODES}
            for nbytes in options.sizes:
                times = medians(pairs, nbytes, options.samples).values()
                row = "".join(f"{1e6 * seconds:12.1f}" for seconds in times)
                print(f"{format_bytes(nbytes):>12}{row}", flush=True)
    except OSError as error:
        sys.exit(f"sdmacoll.bench echo: {error}")
