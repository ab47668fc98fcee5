"""The stages that make a user's calls, on the engine that the communicator chooses."""

import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from mpi4py import MPI

from ..._api.comm import Comm
from ..._base import settings
from ..._base.average import AVG
from ..._base.sizes import format_bytes
from ..._gpu.hardware import HardwareEngine
from .. import gpu_bytes, personalized, sums, workloads
from ..devices import gpu_collectives_of, gpu_context_of
from ..timing import first_error
from ..workloads import Allocator, Workload
from .fixture import Fixture, agree
from .runner import Failed

_KINDS: dict[str, Allocator] = {"ordinary": gpu_bytes.ordinary, "uncached": gpu_bytes.shared}
# One for each kind of round. The other collectives are made of the same.
_COLLECTIVES = (
    workloads.Allgather,
    workloads.Allgatherv,
    workloads.Bcast,
    workloads.Barrier,
    personalized.Alltoallv,
    sums.Allreduce,
)
_SHORT, _LONG = 13, 300_000
_ROUNDS = 2
_ARITHMETIC: tuple[tuple[Any, str, str], ...] = (
    (AVG, "AVG", "e"),
    (AVG, "AVG", "f"),
    (MPI.MAX, "MAX", "d"),
    (MPI.PROD, "PROD", "F"),
)
_RANDOM_BYTES = 32 << 10
_TIMED_BYTES = 16 << 20
_TIMED_CALLS = 4


def collectives(fixture: Fixture) -> str:
    comm, context, stream = fixture.comm, gpu_context_of(fixture.comm), fixture.gpu.take_stream()
    if context.name != "hardware" and settings.ENGINE.get() == "auto" and _has_queues(fixture):
        raise Failed(f"the hardware queues work, yet the ranks chose: {context.describe()}")

    def nonblocking(name: str, *arguments: Any) -> None:
        getattr(comm, f"I{name.lower()}")(*arguments).Wait()

    def on_stream(name: str, *arguments: Any) -> None:
        getattr(comm, name)(*arguments, stream=stream)
        fixture.gpu.runtime.stream_synchronize(stream)

    forms: dict[str, Any] = {"blocking": comm}
    for form, call in (("nonblocking", nonblocking), ("stream=", on_stream)):
        methods = {make.__name__: partial(call, make.__name__) for make in _COLLECTIVES}
        forms[form] = SimpleNamespace(rank=comm.rank, size=comm.size, **methods)
    long = gpu_collectives_of(comm).longest_short() + 1000
    for form, caller in forms.items():
        for make in _COLLECTIVES:
            shares = comm.size if make is sums.Allreduce else 1  # each is a message
            _check(f"{form} {make.__name__}", partial(make, caller), long * shares)
    _compare_arithmetic(comm)
    names = ", ".join(make.__name__ for make in _COLLECTIVES)
    return f"{names} ({', '.join(forms)}); {context.describe()}"


def messages(fixture: Fixture) -> str:
    _check("Sendrecv", partial(_Sendrecv, fixture.comm))
    return "Sendrecv round the ranks, with the runtime's copies"


def windows(fixture: Fixture) -> str:
    _check("put_signal", partial(_PutSignal, fixture.comm))
    _check("put and get", partial(_PutAndGet, fixture.comm))
    return (
        f"put, put_signal, get, wait_signal and quiet; {gpu_context_of(fixture.comm).name} engine"
    )


def bandwidth(fixture: Fixture) -> str:
    """The two sizes at the crossover should take about as long as each other."""
    collectives = gpu_collectives_of(fixture.comm)
    short, engine = collectives.longest_short(), collectives.context.name
    long = _TIMED_BYTES // max(1, fixture.size // 2)
    stored, copied, whole = (_time_allgather(fixture.comm, n) for n in (short, short + 16, long))
    return (
        f"Allgather of {format_bytes(short)} from each rank: {stored * 1e6:.0f} us by stores, and "
        f"{copied * 1e6:.0f} us for 16 bytes more by {'SDMA' if engine == 'hardware' else 'stores'}"
        f"; of {format_bytes(long)}: {whole * 1e6:.0f} us, "
        f"{long * fixture.size / whole / 1e9:.2f} GB/s of output; {engine} engine"
    )


def _time_allgather(comm: Comm, nbytes: int) -> float:
    workload = workloads.Allgather(comm, nbytes, gpu_bytes.shared)
    workload.run(1)
    workload.refill()
    MPI.COMM_WORLD.Barrier()
    start = time.perf_counter()
    workload.run(_TIMED_CALLS)
    seconds: float = MPI.COMM_WORLD.allreduce(time.perf_counter() - start, MPI.MAX)
    agree(workload.first_error())
    return seconds / _TIMED_CALLS


def _has_queues(fixture: Fixture) -> bool:
    """Collective."""
    buses = set(fixture.buses())
    try:
        proven = buses <= HardwareEngine.of(fixture.gpu.ordinal).driver_queues.keys()
    except MPI.Exception:
        proven = False
    return all(MPI.COMM_WORLD.allgather(proven))


def _compare_arithmetic(comm: Comm) -> None:
    """Random bits hold NaNs and subnormal numbers, and show fused or inexact operations."""
    data = np.random.default_rng(comm.rank).integers(0, 256, _RANDOM_BYTES, np.uint8)
    on_gpu = gpu_bytes.ordinary(_RANDOM_BYTES)
    for op, name, code in _ARITHMETIC:
        dtype, expected = np.dtype(code), data.copy()
        interface = on_gpu.__cuda_array_interface__ | {
            "typestr": dtype.str,
            "shape": (_RANDOM_BYTES // dtype.itemsize,),
        }
        on_gpu.set(data)
        comm.Allreduce(MPI.IN_PLACE, SimpleNamespace(__cuda_array_interface__=interface), op)
        comm.Allreduce(MPI.IN_PLACE, expected.view(dtype), op)
        is_same = np.array_equal(on_gpu.get(), expected)
        agree(None if is_same else f"{name} of {dtype} gives other bits on the GPU than on the CPU")


def _check(what: str, make: Callable[[int, Allocator], Workload], long: int = _LONG) -> None:
    for kind, allocate in _KINDS.items():
        for nbytes in (_SHORT, long):
            error = first_error(make(nbytes, allocate), _ROUNDS)
            agree(error and f"{what} of {nbytes} bytes in {kind} memory: {error}")


class _Ring(Workload):
    """Each rank ends with the input of the one before it."""

    comm: Comm

    def __init__(self, comm: Comm, nbytes: int, allocate: Allocator) -> None:
        super().__init__(comm, [nbytes], allocate, nbytes)
        self.left, self.right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size

    def sources(self) -> list[int]:
        return [self.left]


class _Sendrecv(_Ring):
    def run(self, times: int) -> None:
        for _ in range(times):
            self.comm.p2p.Sendrecv(self.input, self.right, 0, self.output, self.left)


class _WindowRing(_Ring):
    def __init__(self, comm: Comm, nbytes: int, allocate: Allocator) -> None:
        super().__init__(comm, nbytes, allocate)
        self.window, self.signals = gpu_bytes.window(comm, nbytes), 0

    def close(self) -> None:
        self.window.close()


class _PutSignal(_WindowRing):
    def run(self, times: int) -> None:
        self.output = self.window.local
        for _ in range(times):
            self.signals += 1
            self.window.put_signal(self.input, self.right)
            self.window.wait_signal(self.left, self.signals)


class _PutAndGet(_WindowRing):
    def run(self, times: int) -> None:
        for _ in range(times):
            self.window.put(self.input, self.comm.rank)
            self.window.quiet()
            self.comm.Barrier()
            self.window.get(self.output, self.left)
            self.window.quiet()
