"""Ping-pong workloads. Ranks 0 and 1 are a pair, as are 2 and 3; an odd one out sits still."""

from itertools import repeat

import numpy as np
from mpi4py import MPI

from .._api.comm import Comm
from . import gpu_bytes
from .workloads import Allocator, Workload

_COUNTER_BYTES = 64
_POLLS_BETWEEN_PROBES = 256


class PingPong(Workload):
    """A call is a round trip, and its time is halved."""

    legs = 2

    def __init__(self, comm: MPI.Intracomm, nbytes: int, allocate: Allocator) -> None:
        self.partner = comm.rank ^ 1
        self.is_paired = self.partner < comm.size
        self.starts = comm.rank < self.partner
        super().__init__(comm, [nbytes * self.is_paired], allocate, nbytes)

    def sources(self) -> list[int]:
        return [self.partner]

    def bus_share(self) -> float:
        return 1.0

    def floors(self) -> list[Workload]:
        return []


class Messages(PingPong):
    def run(self, times: int) -> None:
        p2p = self.comm.p2p if isinstance(self.comm, Comm) else self.comm
        send, recv, partner = self.input, self.output, self.partner
        for _ in repeat(None, times * self.is_paired):
            if self.starts:
                p2p.Send(send, partner)
                p2p.Recv(recv, partner)
            else:
                p2p.Recv(recv, partner)
                p2p.Send(send, partner)


class PutSignal(PingPong):
    def __init__(self, comm: Comm, nbytes: int, allocate: Allocator) -> None:
        super().__init__(comm, nbytes, allocate)
        if isinstance(self.output, gpu_bytes.GpuBytes) and comm._connected().serves_gpus:
            self._window = gpu_bytes.window(comm, len(self.output))
        else:
            self._window = comm.window(len(self.output), np.uint8)
        self.output = self._window.local
        self._signals = 0

    def run(self, times: int) -> None:
        win, send, partner, first = self._window, self.input, self.partner, self._signals + 1
        self._signals += times * self.is_paired
        for count in range(first, self._signals + 1):
            if self.starts:
                win.put_signal(send, partner)
                win.wait_signal(partner, count)
            else:
                win.wait_signal(partner, count)
                win.put_signal(send, partner)
        win.quiet()

    def close(self) -> None:
        self._window.close()


class MpiPutSignal(PingPong):
    """Put, flush, then put a counter that the partner polls, in memory that MPI allocated."""

    def __init__(self, comm: MPI.Intracomm, nbytes: int, allocate: Allocator) -> None:
        super().__init__(comm, nbytes, allocate)
        self._window = MPI.Win.Allocate(_COUNTER_BYTES + len(self.output), comm=comm)
        memory = np.asarray(self._window.tomemory(), np.uint8)
        memory[:] = 0
        self.output = memory[_COUNTER_BYTES:][: len(self.output)]
        self._arrived = memory[:8].data.cast("Q")
        self._sent = np.zeros(8, np.uint8).data.cast("Q")
        self._window.Lock_all(MPI.MODE_NOCHECK)
        comm.Barrier()

    def run(self, times: int) -> None:
        for _ in repeat(None, times * self.is_paired):
            if self.starts:
                self._put_signal()
                self._wait_signal(self._sent[0])
            else:
                self._wait_signal(self._sent[0] + 1)
                self._put_signal()

    def _put_signal(self) -> None:
        win, partner = self._window, self.partner
        win.Put(self.input, partner, _COUNTER_BYTES)
        win.Flush(partner)
        self._sent[0] += 1
        win.Put(self._sent, partner)
        win.Flush(partner)

    def _wait_signal(self, count: int) -> None:
        win, arrived, polls = self._window, self._arrived, 0
        while arrived[0] < count:
            win.Sync()
            polls += 1
            if polls % _POLLS_BETWEEN_PROBES == 0:  # an MPI may need the target's help
                self.comm.Iprobe()
        win.Sync()

    def close(self) -> None:
        self._window.Unlock_all()
        self._window.Free()


def put_signal(comm: MPI.Intracomm, nbytes: int, allocate: Allocator) -> Workload:
    if isinstance(comm, Comm):
        return PutSignal(comm, nbytes, allocate)
    return MpiPutSignal(comm, nbytes, allocate)
