"""Runs long series of checked calls, and fails if memory, mappings, descriptors or threads grow.

    UCX_RCACHE_ENABLE=no .venv/bin/mpirun -np 4 .venv/bin/python -m mpi4py scripts/soak.py

docs/reliability.md has the method.
"""

import argparse
import os
import random
import sys
import traceback
import warnings
from contextlib import nullcontext

import numpy as np
from mpi4py import MPI
from reliability.program import TABLE, Caller, Mix, Program, compare
from reliability.usage import Usage, growths

import sdmacoll

WORLD = MPI.COMM_WORLD
MIX = Mix(long=0.005, delayed=0.001, set_ups=0)
WARM_UP = Mix(long=0.5, delayed=0, set_ups=0)  # touches all the staging that later calls will
POOL = "8M"  # which the warm-up can fill
PARTS = 4  # of a series, after each of which it is measured
TIMEOUT = 120
COUNTS = {
    "calls": 1_000_000,
    "communicators": 2400,  # more than MPICH has contexts
    "windows": 2400,
    "allocations": 50_000,
    "forks": 400,
}


class Dropper(Caller):
    """Closes half of what the program makes, and leaves the rest to the garbage collector."""

    def __init__(self):
        super().__init__()
        self.random = random.Random(WORLD.rank)

    def holding(self, resource):
        # As in mpi4py, only Free gives a derived communicator's handle back to MPI.
        must_free = isinstance(resource, MPI.Comm)
        return resource if must_free or self.random.random() < 0.5 else nullcontext()


class Series:
    """Each method does `count` of something."""

    def __init__(self, program, options):
        self.program, self.options = program, options

    def calls(self, count):
        """Steps make several calls, and not as many on each rank."""
        caller = self.program.caller
        end = caller.calls + count
        while (left := WORLD.allreduce(end - caller.calls, MPI.MAX)) > 0:
            self.program.run(left // 2 + 1)

    def communicators(self, count):
        program = self.program
        for turn in range(count):
            if turn % 3:
                program.step(program.on_a_new_communicator)
            else:  # never freed
                wrapper = sdmacoll.Comm(WORLD, timeout=TIMEOUT, transport=self.options.transport)
                Program(wrapper, program.common.random(), MIX, program.caller).run(4)

    def windows(self, count):
        for _ in range(count):
            self.program.step(self.program.with_a_new_window)

    def allocations(self, count):
        """Each is gathered into, lives for a random while, and must then still be intact."""
        program, live = self.program, []
        for _ in range(count):
            program.salt, length = (
                program.common.getrandbits(30),
                int(2 ** program.common.uniform(0, 15)),
            )
            blocks = [program.block(length, rank) for rank in range(program.size)]
            array = program.own.choice([sdmacoll.empty, sdmacoll.zeros])(
                length * program.size, np.int32
            )
            program.comm.Allgather(blocks[program.rank], array)
            live.append((array, blocks))
            if len(live) > 32:
                array, blocks = live.pop(program.own.randrange(len(live)))
                compare("an array", array, np.concatenate(blocks))
        for array, blocks in live:
            compare("an array", array, np.concatenate(blocks))

    def forks(self, count):
        """A child, started with requests pending, overwrites and frees all that it inherits."""
        program = self.program
        for _ in range(count):
            array = sdmacoll.empty(5000, np.int32)
            array[:] = TABLE[:5000]
            for _ in range(5):
                program.step()
            if (child := os.fork()) == 0:
                os._exit(misbehave(program, array))
            program.run(5)
            if status := os.waitpid(child, 0)[1]:
                raise RuntimeError(f"a forked child ended with wait status {status}")
            compare("an array that a child overwrote", array, TABLE[:5000])


def misbehave(program, array):
    """Returns the child's status."""
    try:
        compare("an inherited array", array, TABLE[:5000])
        for inherited in (array, *program.buffers):
            inherited[:] = 0
        program.buffers.clear()
        sdmacoll.zeros(5000, np.int32)[:] = 1
        program.comm.Barrier()
    except BaseException as error:
        if isinstance(error, sdmacoll.Error) and "forked child" in str(error):
            return 0
        traceback.print_exc()
    return 1


def soak(series, name, count):
    """Returns whether all ranks stayed flat."""
    program, work, part = series.program, getattr(series, name), -(-count // PARTS)
    program.mix = WARM_UP
    work(min(part, 2000))
    program.mix = MIX
    work(part // 2)
    samples = [Usage.settled(program.comm)]
    for _ in range(PARTS):
        work(part)
        samples.append(Usage.settled(program.comm))
    by_rank = WORLD.allgather(samples)
    found = [
        f"rank {rank}: {text}" for rank, theirs in enumerate(by_rank) for text in growths(theirs)
    ]
    if WORLD.rank == 0:
        print(f"{'GREW' if found else 'flat'}: {part * PARTS} {name}", *found, sep="\n    ")
        for field in Usage._fields:
            most = [max(getattr(theirs[n], field) for theirs in by_rank) for n in range(PARTS + 1)]
            print(f"    {field:16}", *(f"{value:9}" for value in most), flush=True)
    return not found


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("series", nargs="*", help=f"some of {', '.join(COUNTS)} (default: all)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every series' length")
    parser.add_argument("--transport", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.series) - set(COUNTS):
        parser.error(f"there is no series {unknown.pop()!r}; choose from {', '.join(COUNTS)}")
    os.environ.setdefault("SDMACOLL_POOL", POOL)
    warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
    with sdmacoll.Comm(WORLD, timeout=TIMEOUT, transport=options.transport) as comm:
        program = Program(comm, options.seed, MIX, Dropper())
        with program.using_a_window():
            series = Series(program, options)
            flat = [
                soak(series, name, max(int(COUNTS[name] * options.scale), 1))
                for name in options.series or COUNTS
            ]
        if WORLD.rank == 0:
            print("PASS" if all(flat) else "FAIL", "with rank 0's calls by path:", comm.stats())
    WORLD.Barrier()
    return 0 if all(flat) else 1


if __name__ == "__main__":
    sys.exit(main())
