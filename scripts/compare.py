"""Compares sdmacoll with MPICH, Open MPI and Intel MPI, with Intel's benchmark in C, and with Gloo.

Run `scripts/setup compare`, and then `.venv/bin/python scripts/compare.py` on an idle machine. It
uses two cores, and writes speed.json (every job's results), speed.md and speed.svg.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, ArgumentTypeError
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import compare_report

from sdmacoll._base.sizes import format_bytes, parse_size

SCRIPTS, VENV = Path(__file__).resolve().parent, Path(sys.prefix)
CORES = 2
LONG = 16 << 20  # from here on, a single call outlasts the machine's changes of speed
DEADLINE_SECONDS = 900
# Without threads an MPI takes no locks, which is how IMB-MPI1 runs too.
LEAN = {"MPI4PY_RC_THREAD_LEVEL": "single", "OPENBLAS_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Mpi:
    launcher: list
    env: dict
    pinned: list  # arguments for a job with a core for each rank
    yielding: list  # and for a job with more ranks than cores

    def run(self, ranks, command):
        placement = self.pinned if ranks <= CORES else self.yielding
        command = list(map(str, [*self.launcher, *placement, "-np", ranks, *command]))
        # timeout ends a launcher with SIGTERM, which that passes on to its ranks.
        job = subprocess.run(
            ["timeout", "--foreground", str(DEADLINE_SECONDS), *command],
            env=LEAN | os.environ | self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if job.returncode:
            sys.exit(f"{job.stdout}{job.stderr}Status {job.returncode} from: {' '.join(command)}")
        return job.stdout


MPIS = {
    "mpich": Mpi(
        [VENV / "bin/mpirun"],
        {"MPIR_CVAR_CH4_CMA_ENABLE": "1"},
        pinned=["-bind-to", "core"],
        yielding=[
            *("-genv", "MPIR_CVAR_CH4_PROGRESS_THROTTLE", "1"),
            *("-genv", "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT", "1"),
        ],
    ),
    "openmpi": Mpi(
        [VENV / "openmpi/bin/mpirun", "--allow-run-as-root", "--oversubscribe"],
        {"MPI4PY_LIBMPI": str(VENV / "openmpi/lib/libmpi.so.40")},
        pinned=["--bind-to", "core"],
        yielding=["--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"],
    ),
    "intel": Mpi(
        [VENV / "intel/bin/mpiexec.hydra", "-hosts", "localhost"],
        {
            "I_MPI_ROOT": str(VENV / "intel"),
            "I_MPI_FABRICS": "shm",
            "LD_LIBRARY_PATH": str(VENV / "intel/lib"),
            "MPI4PY_LIBMPI": str(VENV / "intel/lib/libmpi.so.12"),
        },
        pinned=["-genv", "I_MPI_PIN", "1"],
        yielding=["-genv", "I_MPI_THREAD_YIELD", "2", "-genv", "I_MPI_SPIN_COUNT", "1"],
    ),
}
# Gloo works in threads of its own, which must not be held to their rank's core.
FOR_GLOO = replace(MPIS["mpich"], env={"MPI4PY_RC_THREAD_LEVEL": "multiple"}, pinned=[])
LAUNCHED_BY = MPIS | {"imb": MPIS["intel"], "gloo": FOR_GLOO}


def run_python(peer, ranks, program, sizes, samples):
    with tempfile.NamedTemporaryFile("r") as output:
        arguments = ["--sizes", ",".join(map(str, sizes)), "--samples", samples]
        command = [sys.executable, *program, *arguments, "--json", output.name]
        LAUNCHED_BY[peer].run(ranks, command)
        return {"peer": peer, "ranks": ranks, "touch": False} | json.load(output)


def run_gloo(sizes, samples):
    return run_python("gloo", 2, ["-m", "mpi4py", SCRIPTS / "compare_gloo.py"], sizes, samples)


def run_imb(sizes, samples):
    """IMB-MPI1 times calls one by one between barriers, or back to back. The faster way counts."""
    tables = []
    with tempfile.NamedTemporaryFile("w") as lengths:
        print(*sizes * samples, sep="\n", file=lengths, flush=True)
        for sync in ("on", "off"):
            arguments = ["-msglog", f"0:{max(sizes).bit_length()}", "-msglen", lengths.name]
            arguments += ["-iter", "5000,64", "-sync", sync]
            output = MPIS["intel"].run(2, [VENV / "intel/bin/IMB-MPI1", "Allgather", *arguments])
            rows = re.findall(r"^ *(\d+) +\d+ +[\d.]+ +([\d.]+) +[\d.]+$", output, re.MULTILINE)
            if [int(nbytes) for nbytes, _ in rows] != sizes * samples:
                sys.exit(f"{output}IMB-MPI1 did not time the sizes {sizes}")
            tables.append([float(slowest_rank) / 1e6 for _, slowest_rank in rows])
    results = [
        {
            "operation": "allgather",
            "bytes": nbytes,
            "mpi_seconds": min(median(table[index :: len(sizes)]) for table in tables),
        }
        for index, nbytes in enumerate(sizes)
    ]
    return {"peer": "imb", "MPI": "IMB-MPI1 in C", "ranks": 2, "touch": False, "results": results}


def jobs_of_round(options, number, sizes, samples):
    """Each job's name and function. The MPIs take turns, and another one starts each round."""
    mpis = [name for name in MPIS if name in options.peers]
    mpis = [mpis[(number + index) % len(mpis)] for index in range(len(mpis))]
    for ranks in options.ranks:
        for touch in options.touch:
            for name in mpis:
                program = ["-m", "sdmacoll.bench", *options.operations, "--device", "cpu"]
                program += ["--touch"] * (touch == "yes")
                program += ["--skip", "numpy"] * (ranks > CORES)
                program += ["--skip", "floor"] * (ranks > CORES or name != mpis[0])
                label = f"{name}, {ranks} ranks{', --touch' * (touch == 'yes')}"
                yield label, partial(run_python, name, ranks, program, sizes, samples)
                if (name, ranks, touch) == ("intel", 2, "no") and "imb" in options.peers:
                    yield "IMB-MPI1", partial(run_imb, sizes, samples)
    if "gloo" in options.peers:
        yield "gloo", partial(run_gloo, sizes, min(samples, 3))


def measure(options):
    short = [nbytes for nbytes in options.sizes if nbytes < LONG]
    long = [nbytes for nbytes in options.sizes if nbytes >= LONG]
    rounds = [(short, options.samples)] * options.rounds * bool(short)
    rounds += [(long, options.long_samples)] * options.long_rounds * bool(long)
    jobs, start = [], time.monotonic()
    for number, (sizes, samples) in enumerate(rounds):
        for label, run in jobs_of_round(options, number, sizes, samples):
            progress = f"{time.monotonic() - start:4.0f} s  round {number + 1}/{len(rounds)}"
            print(f"{progress}, to {format_bytes(sizes[-1])}: {label}", file=sys.stderr)
            jobs.append(run() | {"round": number})
            (options.out / "speed.json").write_text(json.dumps(jobs))
    return jobs


def count(text):
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text} is not a whole number from 1")
    return int(text)


def size_list(text):
    sizes = sorted(set(map(parse_size, text.split(","))))
    if any(nbytes % 4 or not nbytes for nbytes in sizes):
        raise ArgumentTypeError(f"{text} must be positive multiples of 4")
    return sizes


def parse():
    parser = ArgumentParser(description=__doc__)

    def some_of(name, choices, **more):
        parser.add_argument(name, nargs="+", choices=choices, default=list(choices), **more)

    def number(name, default, text):
        parser.add_argument(name, type=count, default=default, help=f"{text} (default: {default})")

    some_of("--peers", LAUNCHED_BY)
    some_of("--operations", ["allgather", "alltoall", "allreduce"])
    some_of("--ranks", [2, 4], type=int)
    some_of("--touch", ["no", "yes"])
    parser.add_argument("--sizes", type=size_list, default="8,4k,64k,1M,4M,16M,64M")
    number("--rounds", 3, "jobs for each cell")
    number("--samples", 5, "samples in each job")
    number("--long-rounds", 1, f"jobs from {format_bytes(LONG)}")
    number("--long-samples", 3, f"samples from {format_bytes(LONG)}")
    parser.add_argument("--out", type=Path, default=SCRIPTS.parent / "build", help="a folder")
    parser.add_argument("--redraw", type=Path, metavar="JSON", help="report on an earlier run")
    options = parser.parse_args()
    if options.redraw:
        return options
    if "imb" in options.peers and "intel" not in options.peers:
        parser.error("imb is compared with the job under Intel MPI: add intel to --peers")
    for peer in options.peers:
        if not (launcher := LAUNCHED_BY[peer].launcher[0]).exists():
            parser.error(f"{launcher} is missing: run scripts/setup compare, and .venv/bin/python")
    if len(cpus := sorted(os.sched_getaffinity(0))) < CORES:
        parser.error(f"it needs {CORES} cores, and has {len(cpus)}")
    os.sched_setaffinity(0, cpus[:CORES])
    return options


def main():
    options = parse()
    options.out.mkdir(parents=True, exist_ok=True)
    jobs = json.loads(options.redraw.read_text()) if options.redraw else measure(options)
    results = compare_report.Results(jobs)
    page = compare_report.page(results)
    (options.out / "speed.md").write_text(page)
    compare_report.draw(results, options.out / "speed.svg")
    print(page, end="")


if __name__ == "__main__":
    main()
