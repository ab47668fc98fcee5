"""The order of the stages, and the report."""

import math
import os
import platform
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import mpi4py
from mpi4py import MPI

from ... import __version__
from ..._api.rendezvous import check_launcher
from ..common import cpu_name, mpi_name, say
from . import calls, queues
from .fixture import Fixture
from .runner import FAIL, NO_GPU, PASS, SKIP, TIMEOUT, Runner, StageResult

NO_GPU_STATUS = 77

_OUTPUT_GRACE_SECONDS = 0.2
_SETTINGS = ("SDMACOLL_", "HSA_", "HIP_", "ROCR_", "ROCM_PATH", "GPU_MAX_", "CUDA_VISIBLE_")


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: float  # under a minute in all
    run: Callable[[Fixture], str]
    needs: tuple[str, ...] = ()  # stages that must not have failed


STAGES = (
    Stage("runtime", 15, Fixture.start),
    Stage("IPC", 4, Fixture.share_memory, ("runtime",)),
    Stage("queue", 4, queues.create, ("runtime",)),
    Stage("doorbell", 8, queues.ring_doorbells, ("queue",)),
    Stage("delivery", 3, queues.deliver, ("IPC", "doorbell")),
    Stage("ring wrap", 4, queues.wrap, ("delivery",)),
    Stage("warm cache", 4, queues.read_after_warming, ("delivery",)),
    Stage("collectives", 8, calls.collectives, ("IPC",)),
    Stage("p2p", 2, calls.messages, ("IPC",)),
    Stage("windows", 2, calls.windows, ("collectives",)),
    Stage("bandwidth", 3, calls.bandwidth, ("collectives",)),
    Stage("shutdown", 2, Fixture.close, ("collectives",)),
)


def define(parser: ArgumentParser, name: str) -> None:
    parser.description = (
        "Prove the GPU path on this machine in under a minute, and write a report. Start one rank "
        f"for each GPU. It exits 0 for a pass, 1 for a failure and {NO_GPU_STATUS} with no GPU."
    )
    parser.add_argument(
        "--report",
        metavar="FILE",
        type=Path,
        default="sdmacoll-selftest.txt",
        help="where to write the report (default: sdmacoll-selftest.txt)",
    )
    parser.add_argument(
        "--patience",
        metavar="FACTOR",
        type=_factor,
        default=1.0,
        help="multiply every deadline, on a slow or busy machine (default: 1)",
    )


def main(options: Namespace) -> int:
    check_launcher()
    if MPI.Query_thread() != MPI.THREAD_MULTIPLE:
        raise ValueError("its deadlines need MPI_THREAD_MULTIPLE: use an MPI that has that level")
    report = _Report(options.report)
    runner, fixture = Runner(), Fixture(options.patience)
    verdicts: dict[str, str] = {}
    broken: dict[str, str] = {}  # each stage that did not work, and the first cause
    for stage in STAGES:
        stuck = next((name for name, verdict in verdicts.items() if verdict == TIMEOUT), None)
        if cause := stuck or next(filter(None, map(broken.get, stage.needs)), None):
            broken[stage.name] = cause
            report.add(f"{stage.name:<13}NOT RUN  since {cause} did not pass")
            continue
        report.promise(f"{stage.name:<13}began, and the process ended in it")
        outcome = runner.run(partial(stage.run, fixture), stage.seconds * options.patience)
        report.add(_paragraph(stage.name, outcome))
        verdicts[stage.name] = outcome.verdict
        if outcome.verdict == NO_GPU:
            report.add("\nNO GPU: nothing was tested")
            return NO_GPU_STATUS
        if outcome.verdict not in (PASS, SKIP):
            broken[stage.name] = stage.name
    failed = ", ".join(dict.fromkeys(broken.values()))
    skipped = ", ".join(name for name, verdict in verdicts.items() if verdict == SKIP)
    summary = f"{FAIL}: {failed}" if failed else f"{PASS}: no stage failed"
    report.add(f"\n{summary}{f'; skipped {skipped}' * bool(skipped)}")
    say(f"This report is in {options.report}. Please paste it into any bug report.")
    if failed:  # an orderly exit would wait for a GPU that may never answer
        runner.barrier()
        time.sleep(_OUTPUT_GRACE_SECONDS)
        os._exit(1)
    return 0


class _Report:
    """The file is always up to date, in case a fault on the GPU ends the process."""

    def __init__(self, path: Path) -> None:
        self._path, self._text = path, ""
        driver = Path("/sys/module/amdgpu/version")
        settings = [f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith(_SETTINGS)]
        self.add(
            f"sdmacoll {__version__} selftest on {MPI.COMM_WORLD.size} rank(s)\n"
            f"Python {platform.python_version()}, mpi4py {mpi4py.__version__}, {mpi_name()}\n"
            f"Linux {platform.release()}, {cpu_name()}"
            f"{f', amdgpu {driver.read_text().strip()}' if driver.exists() else ''}\n"
            f"settings: {' '.join(settings) or 'none'}\n"
        )

    def add(self, text: str) -> None:
        self._text += f"{text}\n"
        self.promise("")
        say(text)

    def promise(self, text: str) -> None:
        """Write a line that stands only until the next one."""
        if MPI.COMM_WORLD.rank == 0:
            try:
                self._path.write_text(self._text + text)
            except OSError as error:
                raise OSError(f"{error}; name a writable file with --report") from None


def _paragraph(name: str, outcome: StageResult) -> str:
    ranks = defaultdict(list)
    for rank, remark in enumerate(outcome.remarks):
        ranks[remark].append(str(rank))
    heading = f"{name:<13}{outcome.verdict:<9}{outcome.seconds:.1f} s"
    if len(ranks) == 1:
        return f"{heading}  {outcome.remarks[0]}"
    lines = [f"    rank {', '.join(these)}: {remark}" for remark, these in ranks.items()]
    return "\n".join([heading, *lines])


def _factor(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ArgumentTypeError(f"{text} is not a number above 0")
    return float(text)
