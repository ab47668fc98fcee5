"""MPI's own requests, with our timeout, and with packed copies that are unpacked in time."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal

from mpi4py import MPI

from ..._base.errors import Error, TruncationError
from ..datatypes import Bytes
from ..tickets import nullify
from ..wait import wait_until

Copies = Sequence[Callable[[], None]]

_EAGER_TESTS = 200_000  # before a wait with no timeout starts to rest, and so can warn

# Requests that the program let go of. They hold buffers that MPI may still be using.
_orphans: list[MPI.Request] = []


class MpiRequest(MPI.Request):
    what, awaited = "a request", "a peer"
    find_loss: Callable[[str], Error | None] | None = None  # given `what`
    timeout: float | None = None
    agreement: MPI.Request | None = None  # ends first, unless MPI's would never end
    buffers: object = None  # that mpi4py does not keep alive

    def __del__(self) -> None:
        if self and _orphans is not None:
            _orphans.append(MPI.Request(self))

    def Wait(self, status: MPI.Status | None = None) -> Literal[True]:
        if self.agreement:
            self.agreement.Wait()
        if self.timeout is None:
            with explaining_truncation(self.what):
                for _ in range(_EAGER_TESTS):  # MPI's Wait would hold up signals
                    if MPI.Request.Test(self, status):
                        return True
        what = f"{self.what} is waiting for {self.awaited}"
        find_loss = partial(self.find_loss, self.what) if self.find_loss else None
        wait_until(lambda: self.Test(status), what, self.timeout, find_loss)
        return True

    def Test(self, status: MPI.Status | None = None) -> bool:
        if self.agreement:
            self.agreement.Test()
        with explaining_truncation(self.what):
            return super().Test(status)

    def wait(self, status: MPI.Status | None = None) -> None:
        self.Wait(status)

    def test(self, status: MPI.Status | None = None) -> tuple[bool, None]:
        return self.Test(status), None

    def Free(self) -> None:
        self.__del__()
        nullify(self)


def adopt(started: MPI.Request, what: str, awaited: str, timeout: float | None) -> MpiRequest:
    for _ in range(min(len(_orphans), 2)):  # more than can be added, so that the list shrinks
        with contextlib.suppress(IndexError, MPI.Exception):
            if not (orphan := _orphans.pop(0)).Test():
                _orphans.append(orphan)
    request = MpiRequest(started)
    request.what, request.awaited, request.timeout = what, awaited, timeout
    return request


def copy_out_at_completion(received: Bytes, copies: Copies | None) -> None:
    """mpi4py drops a request's buffer as it completes, whichever Wait or Test does that. So
    `received` must be the very array that it was given, and nothing else may keep it."""
    if copies:
        weakref.finalize(received, lambda: [copy() for copy in copies]).atexit = False


@contextlib.contextmanager
def explaining_truncation(what: str) -> Iterator[None]:
    try:
        yield
    except MPI.Exception as error:
        if error.error_class != MPI.ERR_TRUNCATE or isinstance(error, TruncationError):
            raise
        raise TruncationError(
            f"{what} got a message that is longer than its buffer, so it was truncated. Pass a "
            "larger buffer; Probe tells a message's size."
        ) from error
