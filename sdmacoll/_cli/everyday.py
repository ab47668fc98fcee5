"""`bench everyday`: the calls that most programs make, as they write them, beside plain mpi4py."""

import math
import pickle
import timeit
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5

from .._api.comm import Comm
from .timing import WrongResult

_SAMPLE_SECONDS = 0.02


class Case(NamedTuple):
    """`call` is timed, and must leave in `got` what mpi4py does."""

    name: str
    call: str
    setup: str = ""
    has_pkl5: bool = False  # that is the rival, in place of the plain communicator


class Timing(NamedTuple):
    name: str
    mpi_seconds: float
    seconds: float
    path: str


_TRANSPOSE = """
rows = max({n} // size, 1); a = numbers(rows * rows * size); got = np.zeros_like(a)
column = kept(kept(MPI.DOUBLE.Create_vector(rows, 1, rows * size)).Create_resized(0, 8))
"""
_SLABS = """
n = max(64 // size, 1); a = numbers(2 * n * n * size * 64).view(complex); got = np.zeros_like(a)
def slab(shape, start):
    return kept(MPI.C_DOUBLE_COMPLEX.Create_subarray(shape, (n, n, 64), start))
sent = [slab((n, n * size, 64), (0, n * peer, 0)) for peer in range(size)]
received = [slab((n * size, n, 64), (n * peer, 0, 0)) for peer in range(size)]
places = [1] * size, [0] * size
"""
_ROWS = """
a, got, row = numbers(800), np.zeros(800 * size), kept(MPI.DOUBLE.Create_contiguous(8))
counts = [100] * size
"""
_PAIR = """
a = np.array([(rank % 2, rank)], np.dtype("f8, i4", align=True)); got = np.zeros_like(a)
"""
_OWN_OP = """
def add(first, second, datatype):
    np.frombuffer(second)[:] += np.frombuffer(first)
op, a, got = kept(MPI.Op.Create(add, commute=True)), numbers({n}), np.zeros({n})
"""
_LIST = "x = (1j * numbers(100)).tolist()"
_ONE = "a, got = numbers(1), np.zeros(1)"
_TURN = "comm.Alltoall([a, rows, column], [got, MPI.DOUBLE])"
_SPLIT = "part = comm.Split(0, rank); part.Allreduce(a, got); part.Free()"
CASES = [
    Case("allreduce, a float", "got = comm.allreduce(x)", "x = rank + 0.5"),
    Case("allreduce, a 1 MiB array", "got = comm.allreduce(a)", "a = numbers(1 << 17)"),
    Case("bcast, a small dict", "got = comm.bcast(x)", "x = {'step': rank, 'dt': 0.1, 'tag': 'a'}"),
    Case("bcast, a 4 MiB array", "got = comm.bcast(a)", "a = numbers(1 << 19)"),
    Case("the same, beside pkl5", "got = comm.bcast(a)", "a = numbers(1 << 19)", has_pkl5=True),
    Case("allgather, an int", "got = comm.allgather(rank)"),
    Case("gather, an int", "got = comm.gather(rank)"),
    Case("gather, 1 MiB arrays", "got = comm.gather(a)", "a = numbers(1 << 17)"),
    Case("allgather, 100 complex", "got = comm.allgather(x)", _LIST),
    Case("gather, 100 complex", "got = comm.gather(x)", _LIST),
    Case("bcast, 100 complex", "got = comm.bcast(x)", _LIST),
    Case("scatter, ints", "got = comm.scatter(x)", "x = list(range(size))"),
    Case("alltoall, ints", "got = comm.alltoall(x)", "x = list(range(rank, rank + size))"),
    Case("reduce, a float", "got = comm.reduce(x)", "x = rank + 0.5"),
    Case("scan, an int", "got = comm.scan(rank + 1)"),
    Case("allreduce, with max", "got = comm.allreduce(rank, max)"),
    Case("Allreduce, [a, MPI.DOUBLE]", "comm.Allreduce([a, MPI.DOUBLE], [got, MPI.DOUBLE])", _ONE),
    Case("Bcast, [a, MPI.DOUBLE]", "comm.Bcast([got, MPI.DOUBLE])", "got = numbers(1)"),
    Case("Gatherv, 100 rows of a type", "comm.Gatherv([a, row], [got, counts, row])", _ROWS),
    Case("Alltoall, a 16x16 transpose", _TURN, _TRANSPOSE.format(n=16)),
    Case("Alltoall, a 512x512 transpose", _TURN, _TRANSPOSE.format(n=512)),
    Case(
        "Alltoallw, a 64^3 FFT's slabs",
        "comm.Alltoallw([a, places, sent], [got, places, received])",
        _SLABS,
    ),
    Case(
        "Allreduce, MAXLOC",
        "comm.Allreduce([a, MPI.DOUBLE_INT], [got, MPI.DOUBLE_INT], MPI.MAXLOC)",
        _PAIR,
    ),
    Case("Allreduce, an own op, 8 B", "comm.Allreduce(a, got, op)", _OWN_OP.format(n=1)),
    Case("Allreduce, an own op, 1 MiB", "comm.Allreduce(a, got, op)", _OWN_OP.format(n=1 << 17)),
    Case("Dup, Free", "twin = comm.Dup(); got = twin.rank; twin.Free()"),
    Case("Split, Allreduce, Free", _SPLIT, _ONE),
    Case("Barrier", "got = comm.Barrier()"),
    Case("Scan, inherited", "comm.Scan(a, got)", _ONE),
    Case("Sendrecv, inherited", "comm.Sendrecv(a, (rank + 1) % size, recvbuf=got)", _ONE),
    Case("sendrecv, inherited", "got = comm.sendrecv(rank, (rank + 1) % size)"),
    Case("Get_rank, inherited", "got = comm.Get_rank()"),
]


def time_cases(comm: Comm, samples: int) -> Iterator[Timing]:
    """Collective: medians of interleaved samples, each the slowest rank's."""
    raw = MPI.Intracomm(comm)
    for case in CASES:
        handles: list[MPI.Datatype | MPI.Op] = []
        rival = pkl5.Intracomm(raw) if case.has_pkl5 else raw
        theirs, ours = (_prepared(case, it, handles) for it in (rival, comm))
        before = comm.stats()
        for names in (theirs, ours):
            exec(case.call, names)
        if pickle.dumps(_plain(ours["got"])) != pickle.dumps(_plain(theirs["got"])):
            raise WrongResult(f"FAIL: {case.name} differs from mpi4py's on rank {comm.rank}")
        path = next((name for name, calls in comm.stats().items() if calls > before[name]), "")
        timers = [timeit.Timer(case.call, globals=names) for names in (theirs, ours)]
        counts = [_calls_per_sample(raw, timer) for timer in timers]
        times = np.empty((2, samples))
        for sample, side in np.ndindex(samples, 2):
            side ^= sample % 2
            times[side, sample] = _seconds(raw, timers[side], counts[side])
        mpi_seconds, seconds = np.median(times, axis=1).tolist()
        yield Timing(case.name, mpi_seconds, seconds, path)
        for handle in handles:
            handle.Free()


def _prepared(case: Case, comm: Any, handles: list[Any]) -> dict[str, Any]:
    def kept(handle: Any) -> Any:
        handles.append(handle.Commit() if isinstance(handle, MPI.Datatype) else handle)
        return handle

    names = {"comm": comm, "rank": comm.rank, "size": comm.size, "MPI": MPI, "np": np, "kept": kept}
    names["numbers"] = lambda count: np.arange(count) + 1000.0 * (comm.rank + 1)
    exec(case.setup, names)
    return names


def _plain(result: Any) -> Any:
    if isinstance(result, list):
        return list(map(_plain, result))
    return result.tolist() if isinstance(result, np.ndarray) else result


def _calls_per_sample(raw: MPI.Intracomm, timer: timeit.Timer) -> int:
    _seconds(raw, timer, 8)
    return math.ceil(_SAMPLE_SECONDS / _seconds(raw, timer, 32))


def _seconds(raw: MPI.Intracomm, timer: timeit.Timer, calls: int) -> float:
    raw.Barrier()
    return float(raw.allreduce(timer.timeit(calls) / calls, MPI.MAX))
