"""Starts a nonblocking collective in MPI, on packed bytes, so that every buffer form works."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from mpi4py import MPI

from ...call.byte_messages import LARGEST_COUNT, Bytes, byte_message, run_of_bytes
from .requests import Copies, MpiRequest, adopt


def _apart(buffer: Bytes) -> Bytes:
    """Open MPI takes two equal buffers to mean in place, even empty ones."""
    return buffer if len(buffer) else np.empty(1, np.uint8)


def _blocks(stack: ExitStack, buffer: Bytes, counts: list[int], offsets: list[int]) -> list[Any]:
    """One side of an Alltoallw."""
    size = len(counts)
    if not any(counts):
        return [_apart(buffer[:0]), (counts, counts), [MPI.BYTE] * size]
    if len(buffer) <= LARGEST_COUNT:
        places = [offset if count else 0 for count, offset in zip(counts, offsets, strict=True)]
        return [buffer, (counts, places), [MPI.BYTE] * size]
    types = list(map(partial(run_of_bytes, stack), counts, offsets))
    return [buffer, ([min(count, 1) for count in counts], [0] * size), types]


class MpiStarter:
    """For one call, which `what` describes, and after which `copies` deliver what it received. A
    buffer is None for in place."""

    def __init__(
        self,
        comm: MPI.Intracomm,
        what: str,
        timeout: float | None,
        copies: Copies | None,
        has_private_buffer: bool,
    ) -> None:
        self.comm, self._what, self._timeout = comm, what, timeout
        self.copies, self._is_private = list(copies or ()), has_private_buffer

    def start(self, name: str, arguments: tuple[Any, ...]) -> MpiRequest:
        """With mpi4py's arguments."""
        started = getattr(MPI.Comm, f"I{name.lower()}")(self.comm, *arguments)
        return adopt(started, self._what, self._timeout, arguments, self.copies, self._is_private)

    def bcast(self, buffer: Bytes, root: int) -> MpiRequest:
        with byte_message(buffer) as message:
            return self.start("Bcast", (message, root))

    def allgather(self, send: Bytes | None, recv: Bytes) -> MpiRequest:
        with byte_message(recv[: len(recv) // self.comm.size]) as (_, *block):
            source = MPI.IN_PLACE if send is None else [send, *block]
            return self.start("Allgather", (source, [recv, *block]))

    def allgatherv(
        self, send: Bytes | None, recv: Bytes, counts: list[int], offsets: list[int]
    ) -> MpiRequest:
        """As an Alltoallw, whose datatypes reach any size."""
        rank, size = self.comm.rank, self.comm.size
        own = recv[offsets[rank] :][: counts[rank]]
        if send is not None:
            own[:] = send
        with ExitStack() as stack:
            types = list(map(partial(run_of_bytes, stack), counts, offsets))
            others = [int(peer != rank) for peer in range(size)], [0] * size
            # By its address, since Open MPI takes two equal buffers to mean in place.
            sent = [MPI.BOTTOM, others, [run_of_bytes(stack, len(own), own.ctypes.data)] * size]
            return self.start("Alltoallw", (sent, [recv, others, types]))

    def gather(self, send: Bytes | None, recv: Bytes, root: int) -> MpiRequest:
        with byte_message(recv[: len(recv) // self.comm.size] if send is None else send) as own:
            source = MPI.IN_PLACE if send is None else own
            return self.start("Gather", (source, [recv, *own[1:]], root))

    def scatter(self, send: Bytes, recv: Bytes | None, root: int) -> MpiRequest:
        with byte_message(send[: len(send) // self.comm.size] if recv is None else recv) as own:
            target = MPI.IN_PLACE if recv is None else own
            return self.start("Scatter", ([send, *own[1:]], target, root))

    def alltoall(self, send: Bytes, recv: Bytes) -> MpiRequest:
        with byte_message(recv[: len(recv) // self.comm.size]) as (_, *block):
            return self.start("Alltoall", ([_apart(send), *block], [recv, *block]))

    def alltoallv(
        self,
        send: Bytes,
        send_counts: list[int],
        send_offsets: list[int],
        recv: Bytes,
        counts: list[int],
        offsets: list[int],
    ) -> MpiRequest:
        """As an Alltoallw, since no rank knows whether the others' counts fit an int."""
        with ExitStack() as stack:
            sent = _blocks(stack, send, send_counts, send_offsets)
            received = _blocks(stack, recv, counts, offsets)
            return self.start("Alltoallw", (sent, received))
