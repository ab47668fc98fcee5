"""Workloads that do something else between Iallgather and Wait, for about as long as it takes."""

import time
from itertools import repeat

import numpy as np
from mpi4py import MPI

from .workloads import Allgather, Allocator, Workload

_BYTES_PER_SECOND = 4e9  # the caller's work grows with the message, at this rate
_BYTES_PER_STEP = 16 << 10  # a step of computing takes some microseconds
_ANGLES = np.linspace(0, 1, 1024)


class Overlap(Allgather):
    """The caller computes, so this gains only where each rank has a second core."""

    def __init__(self, comm: MPI.Intracomm, nbytes: int, allocate: Allocator) -> None:
        super().__init__(comm, nbytes, allocate)
        self._sines = np.empty_like(_ANGLES)

    def work(self) -> None:
        for _ in repeat(None, 1 + len(self.input) // _BYTES_PER_STEP):
            np.sin(_ANGLES, out=self._sines)

    def run(self, times: int) -> None:
        comm, (send, recv) = self.comm, self.buffers
        for _ in repeat(None, times):
            request = comm.Iallgather(send, recv)
            self.work()
            request.Wait()

    def floors(self) -> list[Workload]:
        return [_WorkAlone(self)]


class IdleOverlap(Overlap):
    """The caller sleeps, as it does while a GPU computes."""

    def work(self) -> None:
        time.sleep(len(self.input) / _BYTES_PER_SECOND)


class _WorkAlone(Workload):
    def __init__(self, overlap: Overlap) -> None:
        super().__init__(overlap.comm, [0] * overlap.comm.size, np.empty)
        self._work = overlap.work

    def run(self, times: int) -> None:
        for _ in repeat(None, times):
            self._work()
