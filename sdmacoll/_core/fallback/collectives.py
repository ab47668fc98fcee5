"""Collectives through MPI. They take packed bytes, so every buffer form works here too."""

from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import Any, Generic, TypeVar

import numpy as np
from mpi4py import MPI

from ..._base.errors import Error
from ..datatypes import LARGEST_COUNT, Bytes, byte_message, run_of_bytes
from ..wait import wait_request
from .requests import Copies, adopt, copy_out_at_completion

Result = TypeVar("Result")


class _Collectives(Generic[Result]):
    """`send` is None for in place."""

    def __init__(self, comm: MPI.Intracomm, timeout: float | None) -> None:
        self.comm = comm
        self._timeout = timeout

    def barrier(self) -> Result:
        return self._call("Barrier", (), None)

    def bcast(self, buffer: Bytes, root: int) -> Result:
        with byte_message(buffer) as message:
            return self._call("Bcast", (message, root), buffer)

    def allgather(self, send: Bytes | None, recv: Bytes) -> Result:
        with byte_message(recv[: len(recv) // self.comm.size]) as (_, *block):
            source = MPI.IN_PLACE if send is None else [send, *block]
            return self._call("Allgather", (source, [recv, *block]), recv)

    def allgatherv(
        self, send: Bytes | None, recv: Bytes, counts: list[int], offsets: list[int]
    ) -> Result:
        """As an Alltoallw, whose datatypes reach any size. Nor does mpi4py's Iallgatherv keep its
        buffers alive."""
        rank, size = self.comm.rank, self.comm.size
        own = recv[offsets[rank] :][: counts[rank]]
        if send is not None:
            own[:] = send
        with ExitStack() as stack:
            types = list(map(partial(run_of_bytes, stack), counts, offsets))
            others = [int(peer != rank) for peer in range(size)], [0] * size
            # By its address, since Open MPI takes two equal buffers to mean in place.
            sent = [MPI.BOTTOM, others, [run_of_bytes(stack, len(own), own.ctypes.data)] * size]
            return self._call("Alltoallw", (sent, [recv, others, types]), recv)

    def _call(self, name: str, arguments: tuple[Any, ...], recv: Bytes | None) -> Result:
        raise NotImplementedError

    def _start(self, name: str, arguments: tuple[Any, ...]) -> MPI.Request:
        request: MPI.Request = getattr(MPI.Comm, f"I{name.lower()}")(self.comm, *arguments)
        return request


class MpiCollectives(_Collectives[None]):
    """The blocking calls. It owns `comm`.

    MPI's blocking calls cannot be timed out and do not match its nonblocking ones, so all ranks
    use the latter if any has a timeout.
    """

    def __init__(
        self, comm: MPI.Intracomm, timeout: float | None, nonblocking: bool, reason: str
    ) -> None:
        super().__init__(comm, timeout)
        self.reason = reason
        self._nonblocking = nonblocking
        self._refusal: str | None = None

    def close(self, reason: str) -> None:
        self._refusal = f"the communicator is closed: this rank {reason}"
        if not MPI.Is_finalized():
            self.comm.free()

    def fail(self, error: BaseException) -> None:
        self._refusal = f"the communicator failed earlier and can only be freed: {error!r}"

    def check_open(self) -> None:
        if MPI.Is_finalized():
            self.close("called MPI.Finalize")
        if self._refusal:
            raise Error(self._refusal)

    def allgatherv(
        self, send: Bytes | None, recv: Bytes, counts: list[int], offsets: list[int]
    ) -> None:
        # Counts and displacements may not fit an int. Only the counts are the same on all ranks.
        if sum(counts) > LARGEST_COUNT:
            super().allgatherv(send, recv, counts, offsets)
            return
        blocks = [recv[at : at + count] for at, count in zip(offsets, counts, strict=True)]
        if send is not None:
            blocks[self.comm.rank][:] = send
        if max(offsets) > LARGEST_COUNT:
            recv, offsets = np.concatenate(blocks), list(accumulate(counts[:-1], initial=0))
            self.allgatherv(None, recv, counts, offsets)
            for block, at in zip(blocks, offsets, strict=True):
                block[:] = recv[at : at + len(block)]
            return
        self._call("Allgatherv", (MPI.IN_PLACE, [recv, counts, offsets, MPI.BYTE]), recv)

    def _call(self, name: str, arguments: tuple[Any, ...], recv: Bytes | None) -> None:
        if self._nonblocking:
            what = f"{name} through MPI on rank {self.comm.rank} is waiting for its peers"
            try:
                wait_request(self._start(name, arguments), what, self._timeout)
            except BaseException as error:
                self.fail(error)
                raise
        else:
            getattr(self.comm, name)(*arguments)


class MpiStarter(_Collectives[MPI.Request]):
    """Starts one nonblocking call, after which `copies` deliver what it received."""

    def __init__(self, comm: MPI.Intracomm, timeout: float | None, copies: Copies | None) -> None:
        super().__init__(comm, timeout)
        self._copies = copies

    def _call(self, name: str, arguments: tuple[Any, ...], recv: Bytes | None) -> MPI.Request:
        what = f"I{name.lower()} through MPI on rank {self.comm.rank}"
        request = adopt(self._start(name, arguments), what, self._timeout)
        if recv is not None:
            copy_out_at_completion(recv, self._copies)
        return request
