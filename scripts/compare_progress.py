"""Times plain MPI traffic that needs rank 0, which waits in mpi4py's Barrier or in sdmacoll's.

mpirun -np 2 .venv/bin/python scripts/compare_progress.py
"""

import time
from functools import partial

import numpy as np
from mpi4py import MPI

import sdmacoll

WORLD = MPI.COMM_WORLD
SAMPLES = 9
WINDOW = MPI.Win.Create(np.zeros(1, "i8"), comm=WORLD)
SPREAD = [np.zeros(4 << 20), 1, MPI.DOUBLE.Create_vector(2 << 20, 1, 2).Commit()]


def fetch(count, gap):
    one, old = np.ones(1, "i8"), np.zeros(1, "i8")
    for _ in range(count):
        WINDOW.Lock(0)
        WINDOW.Fetch_and_op(one, old, 0)
        WINDOW.Unlock(0)
        until = time.perf_counter() + gap
        while time.perf_counter() < until:
            pass


CASES = {  # what rank 0 starts, and what rank 1 is timed on
    "300 Lock, Fetch_and_op, Unlock": (MPI.Request, partial(fetch, 300, 0)),
    "50 of those, 1 ms apart": (MPI.Request, partial(fetch, 50, 1e-3)),
    "16 MiB of a vector type": (partial(WORLD.Isend, SPREAD, 1), partial(WORLD.Recv, SPREAD, 0)),
}


def seconds(comm, start, work, delay):
    comm.Barrier()
    request, took = start() if WORLD.rank == 0 else MPI.REQUEST_NULL, None
    if WORLD.rank == 1:
        time.sleep(delay)
        began = time.perf_counter()
        work()
        took = time.perf_counter() - began
    comm.Barrier()
    request.Wait()
    return WORLD.bcast(took, 1)


def idle_share(comm):
    """Of a core, in a wait of a second with no traffic."""
    comm.Barrier()
    began = time.process_time()
    time.sleep(WORLD.rank == 1)
    comm.Barrier()
    return time.process_time() - began


def main():
    ours = sdmacoll.Comm(WORLD)
    share = np.median([idle_share(ours) for _ in range(3)])
    if WORLD.rank == 0:
        print(f"A wait of 1 s with no traffic takes {share:.0%} of a core")
    for name, case in CASES.items():
        for delay in (0, 0.1):
            times = [[seconds(it, *case, delay) for it in (WORLD, ours)] for _ in range(SAMPLES)]
            plain, wrapped = np.median(times, axis=0) * 1e3
            if WORLD.rank == 0:
                figures = f"{plain:.2f} ms in mpi4py's, {wrapped:.2f} in ours"
                print(f"{name}, after {delay} s: {figures}, {wrapped / plain:.2f} times as long")
    WINDOW.Free()


if __name__ == "__main__":
    main()
