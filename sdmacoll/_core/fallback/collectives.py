"""Collectives through MPI. They take packed bytes, so every buffer form works here too."""

import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import Any, Generic, TypeVar

import numpy as np
from mpi4py import MPI

from ..._base.errors import Error, MismatchError
from ..._base.machines import Machines
from .. import explain
from ..byte_messages import LARGEST_COUNT, Bytes, byte_message, run_of_bytes
from ..wait import Pace, wait_request
from .agreement import Agreement, Entry, Heard, Words
from .folds import Folder
from .notices import Notices
from .requests import Copies, Header, MpiRequest, adopt
from .signals import HeldSignals

Result = TypeVar("Result")
Then = Callable[[], None] | None

_WHOLE_BYTES = 16 << 10  # up to here, every rank folds the whole of an Allreduce
_ROWS_BYTES = 8 << 20  # the inputs that a blocking reduction gathers at a time
_QUICK_TESTS = range(100)  # before a wait puts itself into words

_abandoned: list[object] = []  # buffers that MPI may yet use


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


class _Collectives(Generic[Result]):
    """A buffer is None for in place. MPI only moves bytes, so reductions keep their order."""

    def __init__(
        self, comm: MPI.Intracomm, timeout: float | None, machines: Machines | None
    ) -> None:
        self.comm, self.machines = comm, machines
        self._timeout = timeout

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

    def gather(self, send: Bytes | None, recv: Bytes, root: int) -> Result:
        with byte_message(recv[: len(recv) // self.comm.size] if send is None else send) as own:
            source = MPI.IN_PLACE if send is None else own
            return self._call("Gather", (source, [recv, *own[1:]], root), recv)

    def scatter(self, send: Bytes, recv: Bytes | None, root: int) -> Result:
        with byte_message(send[: len(send) // self.comm.size] if recv is None else recv) as own:
            target = MPI.IN_PLACE if recv is None else own
            return self._call("Scatter", ([send, *own[1:]], target, root), recv)

    def alltoall(self, send: Bytes, recv: Bytes) -> Result:
        with byte_message(recv[: len(recv) // self.comm.size]) as (_, *block):
            return self._call("Alltoall", ([_apart(send), *block], [recv, *block]), recv)

    def alltoallv(
        self,
        send: Bytes,
        send_counts: list[int],
        send_offsets: list[int],
        recv: Bytes,
        counts: list[int],
        offsets: list[int],
        then: Then = None,
    ) -> Result:
        """As an Alltoallw, since no rank knows whether the others' counts fit an int."""
        with ExitStack() as stack:
            sent = _blocks(stack, send, send_counts, send_offsets)
            received = _blocks(stack, recv, counts, offsets)
            return self._call("Alltoallw", (sent, received), received[0], then)

    def reduce(
        self,
        send: Bytes,
        recv: Bytes,
        counts: list[int],
        offsets: list[int],
        reduction: tuple[int, int],
        widening: int,
    ) -> Result:
        """Rank i gets the result for `counts[i]` bytes at `offsets[i]`."""
        size, own = self.comm.size, counts[self.comm.rank]
        rows = np.empty((size, own), np.uint8)
        fold = partial(Folder(reduction, widening, self.machines).fold, rows, recv[:own])
        places = [rank * own for rank in range(size)]
        return self.alltoallv(send, counts, offsets, rows.reshape(-1), [own] * size, places, fold)

    def allreduce(
        self, send: Bytes, recv: Bytes, reduction: tuple[int, int], widening: int
    ) -> Result:
        rows = np.empty((self.comm.size, len(send)), np.uint8)
        fold = partial(Folder(reduction, widening, self.machines).fold, rows, recv)
        with byte_message(send) as own:
            received = rows.reshape(-1)
            return self._call("Allgather", (own, [received, *own[1:]]), received, fold)

    def _call(
        self, name: str, arguments: tuple[Any, ...], recv: Bytes | None, then: Then = None
    ) -> Result:
        """`then` runs once `recv` is complete."""
        raise NotImplementedError

    def _start(self, name: str, arguments: tuple[Any, ...]) -> MPI.Request:
        request: MPI.Request = getattr(MPI.Comm, f"I{name.lower()}")(self.comm, *arguments)
        return request


class MpiCollectives(_Collectives[None]):
    """The blocking calls, each after `agree`, which is all of a barrier. It owns `comm`.

    They are made of MPI's nonblocking ones, since a wait inside MPI could not end early.
    """

    def __init__(
        self,
        comm: MPI.Intracomm,
        timeout: float | None,
        machines: Machines,
        notices: Notices,
        reason: str,
    ) -> None:
        super().__init__(comm, timeout, machines)
        self.reason, self.notices = reason, notices
        self.agreement, self.held_signals = Agreement(notices), HeldSignals()
        self._refusal: tuple[type[Error], str] | None = None
        self._current: explain.Fingerprint
        self._lent: list[Any] | None = None  # not all of mpi4py's requests keep their buffers
        self.is_parents = False
        _open.add(self)

    def close(self, reason: str, orderly: bool) -> None:
        if self.is_parents:
            return
        if not orderly and not self._refusal:
            self.notices.announce(reason)
        self._refusal = Error, f"the communicator is closed: this rank {reason}"
        if not MPI.Is_finalized():
            self.comm.free()

    def disown(self) -> None:
        self.is_parents, self._refusal = True, (Error, explain.inherited("communicator"))

    def give_up(self, error: BaseException) -> None:
        if self._lent is not None:
            _abandoned.append(self._lent)
        if self._refusal:
            return
        kind = type(error) if isinstance(error, Error) else Error
        self._refusal = kind, explain.failed_earlier("communicator", error)
        if kind is MismatchError:
            self.notices.announce(str(error), is_mismatch=True)
        else:
            self.notices.announce(explain.giving_up(error))

    def check_open(self) -> None:
        if MPI.Is_finalized():
            self.close("called MPI.Finalize", orderly=True)
        if self._refusal:
            raise self._refusal[0](self._refusal[1])

    def agree(self, entry: Entry) -> Heard | None:
        self._current = entry.call
        return self.agreement.check(entry, self._sum)

    def finish(self) -> None:
        self.notices.finished, self._lent = self._current["sequence"], None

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

    def allreduce(
        self, send: Bytes, recv: Bytes, reduction: tuple[int, int], widening: int
    ) -> None:
        """Each rank folds a slice of a long input, a part at a time."""
        if len(send) <= _WHOLE_BYTES:
            super().allreduce(send, recv, reduction, widening)
            return
        rank, size = self.comm.rank, self.comm.size
        for start in range(0, len(send), _ROWS_BYTES):
            source, target = (buffer[start : start + _ROWS_BYTES] for buffer in (send, recv))
            each = -(-len(source) // (64 * size)) * 64
            offsets = [min(peer * each, len(source)) for peer in range(size)]
            counts = [min(each, len(source) - offset) for offset in offsets]
            self.reduce(source, target[offsets[rank] :], counts, offsets, reduction, widening)
            self.allgatherv(None, target, counts, offsets)

    def _call(
        self, name: str, arguments: tuple[Any, ...], recv: Bytes | None, then: Then = None
    ) -> None:
        self._wait(name, arguments, "finish it", Pace.WAKEFUL)
        if then:
            then()

    def _sum(self, words: Words) -> None:
        need = "make it, and MPI does not say which have"
        self._wait("Allreduce", (MPI.IN_PLACE, words), need, Pace.DROWSY)

    def _wait(self, name: str, arguments: tuple[Any, ...], need: str, pace: Pace) -> None:
        lent: list[Any] = [arguments]
        self._lent = lent
        lent.append(request := self._start(name, arguments))
        for _ in _QUICK_TESTS:
            if request.Test():
                return
        doing = explain.through_mpi(self._current, self.notices.rank)
        what = f"{doing} is waiting for all {len(self.notices.processes)} ranks to {need}"
        self.held_signals.note_progress()
        wait_request(request, what, self._timeout, partial(self._find_loss, doing), pace)

    def _find_loss(self, doing: str) -> Error | None:
        self.held_signals.release_if_stalled()
        return self.notices.loss_in_call(self._current["sequence"], doing)


_open: weakref.WeakSet[MpiCollectives] = weakref.WeakSet()


def _disown_all() -> None:
    for collectives in _open:
        collectives.disown()


os.register_at_fork(after_in_child=_disown_all)


class MpiStarter(_Collectives[MPI.Request]):
    """Starts one nonblocking call, after which `copies` deliver what it received."""

    def __init__(
        self,
        comm: MPI.Intracomm,
        timeout: float | None,
        copies: Copies | None,
        machines: Machines | None,
        fallback: MpiCollectives | None,
        entry: Entry,
        has_private_buffer: bool,
    ) -> None:
        super().__init__(comm, timeout, machines)
        self._keeps = has_private_buffer
        self._copies, self._fallback, self._entry = copies or (), fallback, entry

    def barrier(self) -> MPI.Request:
        return self._call("Barrier", (), None)

    def as_given(
        self, name: str, arguments: tuple[Any, ...], header: Header | None, recv: Any = None
    ) -> MPI.Request:
        """A call with mpi4py's arguments."""
        request = self._call(name, arguments, recv)
        request.header = header
        if not request.unpack:
            request.buffers = arguments
        return request

    def _call(
        self, name: str, arguments: tuple[Any, ...], recv: Bytes | None, then: Then = None
    ) -> MpiRequest:
        what = explain.through_mpi(self._entry.call, self.comm.rank)
        started, copies = self._start(name, arguments), [*filter(None, [then]), *self._copies]
        request = adopt(
            started, what, "the other ranks", self._timeout, recv, copies, keeps_buffers=self._keeps
        )
        if self._fallback:
            self._fallback.agreement.note(self._entry)
            number = self._entry.call["sequence"]
            self._fallback.notices.note_start(number, request)
            request.find_loss = partial(self._fallback.notices.loss_in_call, number)
        return request
