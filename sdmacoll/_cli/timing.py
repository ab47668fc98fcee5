"""Times contenders in turn, so that a noisy machine treats them alike."""

import gc
import math
import time
from collections import Counter
from dataclasses import dataclass
from typing import cast

import numpy as np
from mpi4py import MPI

from .._api.comm import Comm
from .arrivals import Arrival
from .devices import Cpu
from .operations import OPERATIONS
from .workloads import Workload

_SAMPLE_SECONDS = 0.01


class WrongResult(ValueError):
    pass


@dataclass(frozen=True)
class Measurement:
    """Median seconds per call: of "mpi", of each kind of array, and maybe "floor" or "vendor"."""

    operation: str
    nbytes: int
    output_bytes: int
    bus_share: float
    seconds: dict[str, float]
    routes: dict[str, str]  # the route that each kind of array took
    arrival: Arrival | None = None  # None in a hot loop

    def ratio(self, contender: str) -> float:
        return self.seconds["mpi"] / self.seconds[contender]

    def algorithm_bandwidth(self, contender: str) -> float:
        """In GB/s."""
        return self.output_bytes / self.seconds[contender] / 1e9

    def bus_bandwidth(self, contender: str) -> float:
        return self.algorithm_bandwidth(contender) * self.bus_share


def measure(
    comm: Comm,
    device: Cpu,
    operation: str,
    nbytes: int,
    samples: int,
    touch: bool,
    floor: bool,
    arrival: Arrival | None = None,
) -> Measurement:
    """Collective. mpi4py runs on ordinary arrays, as it does in users' programs."""
    make = OPERATIONS[operation]
    contenders = {"mpi": device.mpi(operation, nbytes)}
    contenders |= {name: make(comm, nbytes, allocate) for name, allocate in device.arrays.items()}
    if device.vendor and operation in device.vendor.OPERATIONS:
        library = cast(MPI.Intracomm, device.vendor)
        contenders["vendor"] = make(library, nbytes, device.arrays[device.plain])
    floor = floor and device.name == "cpu" and not arrival
    for number, workload in enumerate(contenders["mpi"].floors() if floor else ()):
        contenders[f"floor {number}"] = workload
    routes = {name: _route_of(comm, contenders[name]) for name in device.arrays}

    workloads = list(contenders.values())
    first = workloads[0]
    times = medians(comm, workloads, samples, touch, arrival)
    seconds = dict(zip(contenders, times, strict=True))
    if floors := [seconds.pop(name) for name in contenders if name.startswith("floor")]:
        seconds["floor"] = min(floors)
    size, share = len(first.output), first.bus_share()
    return Measurement(operation, nbytes, size, share, seconds, routes, arrival)


def medians(
    comm: Comm, workloads: list[Workload], samples: int, touch: bool, arrival: Arrival | None = None
) -> list[float]:
    """Collective: the seconds for a call of each, on the slowest rank. It closes them."""
    calls = [_calls_per_sample(comm, workload, touch) for workload in workloads]
    times = np.empty((len(workloads), samples))
    for sample in range(samples):
        for index in np.roll(np.arange(len(workloads)), sample):
            times[index, sample] = _sample(comm, workloads[index], calls[index], touch, arrival)
    for workload in workloads:
        workload.close()
    MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, times, MPI.MAX)
    return list(map(float, np.median(times, axis=1) / workloads[0].legs))


def first_error(workload: Workload, rounds: int) -> str | None:
    """Collective: run it with changing data, check every byte, and close it."""
    error = None
    for _ in range(rounds):  # all of them, to stay in step with the other ranks
        workload.refill()
        workload.run(1)
        error = error or workload.first_error()
        MPI.COMM_WORLD.Barrier()  # a window may be overwritten as soon as the next round begins
    workload.close()
    return error


def _route_of(comm: Comm, workload: Workload) -> str:
    def routes() -> Counter[str]:
        return Counter(comm._connected().calls.routes()) + Counter(comm.p2p._counts.routes())

    before = routes()
    workload.run(1)
    return next(iter(routes() - before), "put")


def _calls_per_sample(comm: Comm, workload: Workload, touch: bool) -> int:
    def slowest() -> float:
        return float(MPI.COMM_WORLD.allreduce(_time(comm, workload, calls, touch), MPI.MAX))

    calls, enough = 1, _SAMPLE_SECONDS / 4
    workload.refill()
    # Twice, since page faults or the scheduler may have slowed the first.
    while slowest() * calls < enough or (seconds := slowest()) * calls < enough:
        calls *= 8
    return math.ceil(_SAMPLE_SECONDS / seconds)


def _sample(
    comm: Comm, workload: Workload, calls: int, touch: bool, arrival: Arrival | None
) -> float:
    workload.refill()
    comm.Barrier()  # no rank is still checking an output that a put could reach
    workload.run(min(calls, 2))  # so that the caches are as the contender itself leaves them
    workload.spoil()
    seconds = arrival.added_seconds(workload) if arrival else _time(comm, workload, calls, touch)
    comm.Barrier()  # checking would compete with ranks that are still being timed
    if error := workload.first_error():
        raise WrongResult(f"FAIL: {type(workload).__name__} gave a wrong result: {error}")
    return seconds


def _time(comm: Comm, workload: Workload, calls: int, touch: bool) -> float:
    run = workload.run_touching if touch else workload.run
    gc.disable()
    try:
        comm.Barrier()
        comm.Barrier()  # a rank may have been asleep in the first, and leave it late
        start = time.perf_counter()
        run(calls)
        return (time.perf_counter() - start) / calls
    finally:
        gc.enable()
