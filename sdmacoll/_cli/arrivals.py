"""Calls as programs make them: ranks come at different times, and with cold caches.

What a call adds is the time from the last rank's arrival to the last rank's return.
"""

import functools
import time
from dataclasses import dataclass

import numpy as np
from mpi4py import MPI

from .workloads import Bytes, Workload

_EVICTED_BYTES = 64 << 20  # more than a core's caches hold
_LINE_BYTES = 64
_SAMPLE_SECONDS = 0.02


@dataclass(frozen=True)
class Arrival:
    late: float = 0  # seconds for which one rank computes first. Ranks take turns.
    is_cold: bool = False

    def __str__(self) -> str:
        return "with cold caches" if self.is_cold else f"with a rank {self.late * 1e3:g} ms late"

    def added_seconds(self, workload: Workload) -> float:
        """Collective: the median over some calls. The ranks must share a clock."""
        world = MPI.COMM_WORLD
        turns = max(2, int(_SAMPLE_SECONDS / self.late / world.size)) if self.late else 2
        moments = np.empty((turns * world.size, 2))
        for number, moment in enumerate(moments):
            world.Barrier()
            self._compute(is_late=number % world.size == world.rank)
            start = time.perf_counter()
            workload.run(1)
            end = time.perf_counter()
            moment[:] = start, end
        world.Allreduce(MPI.IN_PLACE, moments, MPI.MAX)
        return float(np.median(moments[:, 1] - moments[:, 0]))

    def _compute(self, is_late: bool) -> None:
        if self.is_cold:
            _ballast()[::_LINE_BYTES] += 1
        until = time.perf_counter() + self.late * is_late
        while time.perf_counter() < until:
            pass


@functools.cache
def _ballast() -> Bytes:
    return np.ones(_EVICTED_BYTES, np.uint8)
