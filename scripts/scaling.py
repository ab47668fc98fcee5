"""Measures what set-up costs each rank as a job grows, beside plain MPI. Prints a Markdown table.

    python scripts/scaling.py [--ranks 2 8 32] [--repeats 5] [--mpirun "mpirun --oversubscribe"]

Each number of ranks is one job. A time is the slowest rank's, and the median of the repeats. All
else is the mean over the ranks of what one more live object adds.
"""

import argparse
import ctypes
import json
import os
import shlex
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

PR_SET_THP_DISABLE = 41
MEASURES = {
    "time": "Time, ms",
    "exchanges": "Set-up exchanges",
    "private": "Private, KiB",
    "shared": "Shared, KiB",
    "mappings": "Mappings",
    "descriptors": "Descriptors",
}


def lines_of(name):
    with Path("/proc/self", name).open() as file:  # line by line, which itself takes no memory
        yield from file


def private_kibibytes():
    fields = ("RssAnon:", "VmPTE:")
    return sum(int(line.split()[1]) for line in lines_of("status") if line.startswith(fields))


class Meter:
    def __init__(self, world):
        from sdmacoll._base.mpi_bootstrap import MpiBootstrap
        from sdmacoll._memory import segment
        from sdmacoll._memory.mapping import Mapping

        self._world, self._exchanges, self._files = world, 0, []
        share = MpiBootstrap.share

        def counted(*arguments):
            self._exchanges += 1
            return share(*arguments)

        def noted(file, *arguments):
            self._files.append(os.dup(file.fileno()))
            return Mapping(file, *arguments)

        # PSS misses pages that are reserved but untouched, so a segment is weighed by its file.
        MpiBootstrap.share, segment.Mapping = counted, noted

    def usage(self):
        self._world.Barrier()
        ours = sum(os.fstat(file).st_blocks for file in self._files) / 2 / self._world.size
        mappings, others = 0, 0
        for line in lines_of("smaps"):
            name, *fields = line.split()
            if not name.endswith(":"):
                mappings += 1
                counts = fields[0].endswith("s") and "sdmacoll-segment" not in line
            elif name == "Pss:" and counts:
                others += int(fields[0])
        usage = Counter(
            exchanges=self._exchanges,
            private=private_kibibytes(),
            shared=ours + others,
            mappings=mappings,
            descriptors=len(os.listdir("/proc/self/fd")) - len(self._files),
        )
        self._world.Barrier()
        return usage

    def measure(self, make, repeats):
        """Returns the figures, and what was made."""
        made, times, before = [], [], self.usage()
        for _ in range(repeats):
            self._world.Barrier()
            start = time.perf_counter()
            made.append(make())
            times.append(self._world.allreduce(time.perf_counter() - start, max))
        after = self.usage()
        everyone = self._world.allgather({name: after[name] - before[name] for name in after})
        figures = {name: statistics.mean(one[name] for one in everyone) / repeats for name in after}
        return figures | {"time": 1e3 * statistics.median(times)}, made


def run_rank(repeats):
    import numpy as np
    from mpi4py import MPI

    from sdmacoll import Comm

    world = MPI.COMM_WORLD
    meter, results = Meter(world), {}

    def measure(name, make, times=repeats):
        results[name], made = meter.measure(make, times)
        return made

    def duplicate_and_split():
        duplicate = world.Dup()
        return duplicate, duplicate.Split_type(MPI.COMM_TYPE_SHARED)

    def used_duplicate():
        used, send, recv = comm.Dup(), np.ones(512), np.empty(512)
        for _ in range(100):
            used.p2p.Sendrecv(send, (used.rank + 1) % used.size, 0, recv)
        used.Allreduce(send, recv)
        return used

    meter.measure(duplicate_and_split, 1)  # MPI's own first-time costs are nobody's
    measure("MPI: `Dup` and `Split_type`", duplicate_and_split)
    (comm,) = measure("The first `Comm`", lambda: Comm(world), 1)
    kept = measure("A later `Comm`", lambda: Comm(world))
    kept += measure("`Dup`", comm.Dup)
    kept += measure("`Dup`, 100 messages round a ring, `Allreduce`", used_duplicate, 1)
    theirs = measure("MPI: `Win.Allocate` of 4 KiB", lambda: MPI.Win.Allocate(4096, comm=world))
    kept += measure("`window` of 4 KiB", lambda: comm.window(4096, "uint8"))
    for window in theirs:
        window.Free()
    if world.rank == 0:
        print(json.dumps(results))


def table(jobs):
    sizes = " / ".join(map(str, jobs))
    yield f"| At {sizes} ranks | {' | '.join(MEASURES.values())} |"
    yield "|---" * (len(MEASURES) + 1) + "|"
    for row in next(iter(jobs.values())):
        cells = (
            " / ".join(f"{max(0, job[row][name]):.{name == 'time':d}f}" for job in jobs.values())
            for name in MEASURES
        )
        yield f"| {row} | {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 8, 32])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--mpirun", default=str(Path(sys.executable).with_name("mpirun")))
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        return run_rank(options.repeats)
    program = [
        sys.executable,
        "-m",
        "mpi4py",
        __file__,
        "--as-rank",
        f"--repeats={options.repeats}",
    ]
    # Huge pages would make private memory grow in steps of 2 MiB. The ranks inherit this.
    ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (PR_SET_THP_DISABLE, 1, 0, 0, 0)))
    jobs = {}
    for ranks in options.ranks:
        command = [*shlex.split(options.mpirun), "-np", str(ranks), *program]
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        output = subprocess.check_output(command, env=environment, timeout=600)
        jobs[ranks] = json.loads(output.splitlines()[-1])
    return print(*table(jobs), sep="\n")


if __name__ == "__main__":
    main()
