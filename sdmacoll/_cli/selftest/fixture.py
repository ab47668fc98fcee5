"""What the stages share: the rank's GPU, a communicator, and memory that all ranks map."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..._api.comm import Comm
from ..._gpu.context import Gpu
from ..._gpu.hardware import RING_BYTES, close_all
from .. import gpu_bytes
from ..devices import describe_gpu, describe_runtime, local_rank, select_gpu
from ..gpu_bytes import GpuBytes
from .runner import Failed

WORDS = RING_BYTES // 32 * 5 // 4  # with a packet for each, a quarter more than a ring holds
ROW = 128  # of counters, for each sender

_STEP = 0x9E3779B97F4A7C15  # as in the kernels


def pattern(seed: int, count: int) -> NDArray[np.uint64]:
    return np.arange(count, dtype=np.uint64) * np.uint64(_STEP) + np.uint64(seed)


def agree(problem: str | None) -> None:
    """Collective: if one rank has a problem all raise it, so that none is left waiting."""
    if first := next(filter(None, MPI.COMM_WORLD.allgather(problem)), None):
        raise Failed(first)


def together(action: Callable[[], Any]) -> Any:
    """Collective: do something local, which fails on all ranks or on none."""
    result = problem = None
    try:
        result = action()
    except (MPI.Exception, MemoryError) as error:
        problem = f"rank {MPI.COMM_WORLD.rank}: {error}"
    agree(problem)
    return result


class Fixture:
    gpu: Gpu
    comm: Comm

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        self.areas: list[int] = []  # each rank's WORDS words, and then its counters
        self.signals = [0] * self.size  # received from each rank
        self.kept: list[object] = []  # what a kernel or copy that failed may yet touch
        self._turn = 0
        self._rank_here = local_rank()

    def seeds(self) -> list[int]:
        """A seed for each rank that has not been used before."""
        self._turn += 1
        return [self._turn << 32 | rank + 1 for rank in range(self.size)]

    def start(self) -> str:
        self.gpu = select_gpu(self._rank_here)
        kernels = f"{len(self.gpu.kernels)} kernels loaded"
        return f"{describe_gpu(self.gpu)}; {describe_runtime(self.gpu)}; {kernels}"

    def share_memory(self) -> str:
        self.comm = Comm(MPI.COMM_WORLD)
        connection = self.comm._connected()
        if not connection.queues or len(connection.machines) > 1:
            raise Failed(f"{connection.describe()}. Run the selftest on one machine at a time")
        device = self.gpu.device
        heaps = [process.heap for process in connection.queues.machine.processes if process.heap]
        self._area = together(partial(gpu_bytes.shared, 8 * WORDS + ROW * self.size))
        self._area.set(np.zeros(len(self._area), np.uint8))
        exports = MPI.COMM_WORLD.allgather(device.export(self._area.address))
        areas = together(
            lambda: [
                self._area.address if rank == self.rank else device.attach(heap, *export)
                for rank, (heap, export) in enumerate(zip(heaps, exports, strict=True))
            ]
        )
        for distance in range(self.size):
            seeds, sender = self.seeds(), (self.rank - distance) % self.size
            GpuBytes(areas[(self.rank + distance) % self.size], 4096).set(
                pattern(seeds[self.rank], 512)
            )
            MPI.COMM_WORLD.Barrier()
            got = self._area.get(np.empty(512, np.uint64))
            wrong = not np.array_equal(got, pattern(seeds[sender], 512))
            agree(f"rank {self.rank} does not see what rank {sender} copied to it" * wrong)
        self.areas = areas
        if self.size == 1:
            return "memory was exported, but one rank has no peer to open it: use mpirun -np 2"
        return "every rank opened every peer's GPU memory, and wrote to it"

    def buses(self) -> list[str]:
        """Collective."""
        return MPI.COMM_WORLD.allgather(self.gpu.bus)

    def close(self) -> str:
        self.comm.Free()
        MPI.COMM_WORLD.Barrier()
        close_all()
        return "the communicator and the queues were released"
