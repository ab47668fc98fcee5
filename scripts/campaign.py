"""Runs seeded jobs in which a rank is killed, stopped or raises, or a link is cut, and judges them.

    .venv/bin/python scripts/campaign.py              # seeds 0 to 314
    .venv/bin/python scripts/campaign.py 17 --verbose

It needs `ip`, and root or user namespaces. docs/reliability.md has the method.
"""

import argparse
import json
import os
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent
sys.path.append(str(SCRIPTS.parent / "tests"))

from reliability.judge import Record, complaints, mpich_crashes  # noqa: E402
from reliability.plan import Plan  # noqa: E402
from reliability.sandbox import Sandbox  # noqa: E402
from support.launch import launcher  # noqa: E402

ALL_SEEDS = range(315)
DEADLINE = 60  # seconds from the fault. A job has five times that to reach it
CRASHED = "MPICH-crash"  # neither a pass nor a fault of ours
GRACE = 10  # seconds, for killed processes to go
PYTHONPATH = os.pathsep.join(filter(None, [str(SCRIPTS), os.environ.get("PYTHONPATH")]))
TIMEOUTS = [2, 8]  # for silent faults. The second is for a machine too busy for the first
# Keeps a rank's death from the launcher, which would otherwise end the job for us.
HIDING_SHELL = """
"$@"; status=$?
until [ -e "$0/over" ]; do sleep 0.1; done
[ $status -gt 128 ] && kill -KILL $$
exit $status
"""


def command_of(plan, folder, timeout):
    command, env = launcher(plan.ranks, plan.mpi, plan.hosts)
    command += ["sh", "-c", HIDING_SHELL, folder] * (plan.hidden and plan.fault == "kill")
    env = env | {
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": PYTHONPATH,
        "SDMACOLL_NETWORK": plan.network,
        "UCX_ERROR_SIGNALS": "SEGV",  # for a backtrace
        "UCX_HANDLE_ERRORS": "bt",
        "SDMACOLL_CMA": "0" if plan.path == "staged" else "1",
    }
    if plan.fault == "cut" and plan.seed % 2:
        env["SDMACOLL_SILENCE"], timeout = str(timeout), 2 * timeout
    timeout *= plan.is_silent
    return [*command, sys.executable, "-m", "reliability.rank", plan.seed, folder, timeout], env


def watch(plan, job, deadline):
    """Starts the ranks together, and lets the job end once they have all reported."""
    events, end, is_stopped = job.folder / "events", time.monotonic() + 5 * deadline, True
    events.touch()
    while True:
        status = job.status()
        record = Record(list(map(json.loads, events.read_text().split("\n")[:-1])), status, [])
        if status is not None or time.monotonic() > end:
            return record
        if record.texts("aim"):
            end = min(end, time.monotonic() + deadline)
        if len(record.texts("ready")) == plan.ranks:
            (job.folder / "start").touch()
        missing = plan.must_report - record.texts("end").keys()
        if len(missing) <= mpich_crashes(plan, job.output()):
            (job.folder / "over").touch()
        elif plan.fault == "stop, resume" and missing == {plan.victim} and is_stopped:
            job.send(signal.SIGCONT)
            is_stopped = False
        time.sleep(0.05)


def run(plan, deadline=DEADLINE, command_of=command_of):
    for timeout in TIMEOUTS:
        with tempfile.TemporaryDirectory(prefix="campaign") as name:
            folder = Path(name)
            with Sandbox(folder, *command_of(plan, folder, timeout)) as job:
                record = watch(plan, job, deadline)
                if record.status is None:
                    job.send(signal.SIGUSR1, sys.executable)  # for the ranks' stacks
                    time.sleep(0.5)
                else:
                    record.leftovers = job.leftovers(GRACE)
                record.output = job.output()
        if not (plan.is_silent and record.timed_out_before_the_fault()):
            break
    return record


def seeds(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("seeds", type=seeds, nargs="*", default=[ALL_SEEDS], help="as 17 or 0-99")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time (default 2)")
    parser.add_argument("--deadline", type=float, default=DEADLINE, help="seconds from the fault")
    parser.add_argument("--verbose", action="store_true", help="show every run's errors and output")
    options = parser.parse_args()
    plans = [Plan.of(seed) for some in options.seeds for seed in some]
    tally, delays, seeds_with = defaultdict(Counter), defaultdict(list), defaultdict(list)

    def try_out(plan):
        record = run(plan, options.deadline)
        found, endings = complaints(plan, record), record.texts("end")
        outcome = "FAIL" if found else CRASHED if mpich_crashes(plan, record.output) else "ok"
        lines = [f"{outcome} {plan} ({record.texts('aim').get(plan.victim)})"]
        if not plan.is_silent and (seconds := record.seconds_to_notice(plan.victim)) is not None:
            delays[plan.fault].append(seconds)
            lines[0] += f", noticed in {seconds:.2f} s"
        if found or options.verbose:
            lines += [*found, *(f"rank {rank}: {endings[rank]}" for rank in sorted(endings))]
        lines += record.output.splitlines() * (options.verbose or bool(found))
        print("\n    ".join(lines) + "\n", end="", flush=True)
        return outcome, [ending.partition(":")[0] for ending in endings.values()]

    with ThreadPoolExecutor(options.jobs) as pool:
        for plan, (outcome, errors) in zip(plans, pool.map(try_out, plans), strict=True):
            tally[plan.fault].update(["runs", outcome, *sorted(errors)])
            seeds_with[outcome].append(plan.seed)
    for fault, counts in tally.items():
        print(f"{fault}: " + ", ".join(f"{count} {name}" for name, count in counts.items()))
    for fault, times in delays.items():
        print(
            f"{fault}: with no timeout, all survivors knew within {max(times):.2f} s "
            f"(median {statistics.median(times):.2f} s, {len(times)} runs)"
        )
    print(f"{len(seeds_with['ok'])} of {len(plans)} runs passed.")
    print("MPICH itself crashed a survivor in seeds:", *seeds_with[CRASHED] or ["none"])
    print("Failed seeds:", *seeds_with["FAIL"] or ["none"])
    return bool(seeds_with["FAIL"])


if __name__ == "__main__":
    sys.exit(main())
