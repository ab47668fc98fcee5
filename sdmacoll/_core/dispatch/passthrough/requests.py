"""MPI's own requests, with our timeout, and with packed copies that are unpacked in time."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Literal, Protocol

from mpi4py import MPI

from ...._base.lifecycle import keep
from ...runtime.grequests import holding, nullify
from ...runtime.wait import wait_until
from .unpacking import Unpacking, can_unpack_in_time

Copies = Sequence[Callable[[], None]]

_EAGER_TESTS = 200_000  # before a wait with no timeout starts to rest, and so can warn

# The tests of requests that the program let go of. They hold buffers that MPI may still be using.
_orphans: list[Callable[[], object]] = []


class Header(Protocol):
    """Of a call, posted for peers to compare. Its methods raise if one is making another."""

    def wait(self) -> None: ...
    def test(self) -> None: ...


class _Anchor(bytearray):
    arguments: object


class MpiRequest(MPI.Request):
    what = "a request"
    timeout: float | None = None
    header: Header | None = None  # ends first, unless MPI's would never end
    advance: Callable[[], object] | None = None  # that of its Unpacking
    unpack: Callable[[], object] | None = None  # or else, once it is complete
    is_private = False  # some of its buffers are ours

    def __del__(self) -> None:
        """The program may have ended it through a copy, so its handle must not be used again."""
        if self and self.advance and _orphans is not None:
            _orphans.append(self.advance)
        elif self and self.is_private and keep is not None:
            keep(MPI.Request(self))

    def Wait(self, status: MPI.Status | None = None) -> Literal[True]:
        if self.header:
            self.header.wait()
        if self.timeout is None:
            for _ in range(_EAGER_TESTS):  # MPI's Wait would hold up signals
                if (not self.advance or self.advance()) and MPI.Request.Test(self, status):
                    return True
        what = f"{self.what} is waiting for the other ranks"
        wait_until(lambda: self.Test(status), what, self.timeout)
        return True

    def Test(self, status: MPI.Status | None = None) -> bool:
        if self.header:
            self.header.test()
        return bool(not self.advance or self.advance()) and super().Test(status)

    def Get_status(self, status: MPI.Status | None = None) -> bool:
        if self.advance:
            self.advance()
        if (is_complete := super().Get_status(status)) and self.unpack:
            self.unpack()
        return is_complete

    def get_status(self, status: MPI.Status | None = None) -> bool:
        return self.Get_status(status)

    def wait(self, status: MPI.Status | None = None) -> None:
        self.Wait(status)

    def test(self, status: MPI.Status | None = None) -> tuple[bool, None]:
        return self.Test(status), None

    def Free(self) -> None:
        if self:
            _orphans.append(MPI.Request(self).Test)
        nullify(self)


def adopt(
    started: MPI.Request,
    what: str,
    timeout: float | None,
    arguments: object,
    copies: Copies,
    keeps_buffers: bool,
) -> MpiRequest:
    """`copies` deliver what the call receives. With those, or `keeps_buffers`, its `arguments`
    outlive a request that is dropped."""
    for _ in range(min(len(_orphans), 2)):  # more than can be added, so that the list shrinks
        with contextlib.suppress(IndexError, MPI.Exception):
            if not (orphan := _orphans.pop(0))():
                _orphans.append(orphan)
    anchor = _Anchor()
    anchor.arguments = arguments
    started = holding(started, anchor)
    if (copies or keeps_buffers) and can_unpack_in_time():
        unpacking = Unpacking(started, copies)
        request = MpiRequest(unpacking.request)
        request.advance = unpacking.advance
    else:
        request = MpiRequest(started)
        request.is_private = bool(copies) or keeps_buffers
        if copies:  # mpi4py drops the anchor as the request completes, in whichever Wait or Test
            request.unpack = unpack = weakref.finalize(anchor, lambda: [copy() for copy in copies])
            unpack.atexit = False
    request.what, request.timeout = what, timeout
    return request
