"""What a call returns to torch, if the host sees it to its end."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from mpi4py import MPI

from .._base.errors import Error, MpiTypeError, MpiValueError
from .._core.runtime.wait import wait_until
from ._callback_threads import Route
from ._quirks import untraced
from ._tracing import is_profiling, span


def renamed(error: Exception, name: str) -> Exception:
    """The error with torch's name for the call, if it is of a kind that we raise."""
    kind = type(error)
    if kind in (MpiTypeError, MpiValueError):
        kind = TypeError if kind is MpiTypeError else ValueError
    if isinstance(error, Error) or kind in (TypeError, ValueError):
        return kind(f"torch.distributed.{name}: {error}").with_traceback(error.__traceback__)
    return error


class Pending:
    """A call's requests. Several threads may wait, and one at a time takes them further."""

    def __init__(
        self, name: str, requests: list[MPI.Request], ending: Callable[[], None] | None
    ) -> None:
        self.name, self.requests, self.ending = name, requests, ending
        self.status = MPI.Status()
        self.error: Exception | None = None
        self.is_done = False
        self._lock = threading.Lock()

    def advance(self, block: bool = True) -> bool:
        if not self.is_done and self._lock.acquire(block):
            try:
                self.is_done = self.is_done or self._finish(block)
            except MPI.Exception as error:
                self.error, self.is_done = renamed(error, self.name), True
            finally:
                self._lock.release()
        return self.is_done

    def wait(self, seconds: float = 0) -> None:
        if seconds > 0:
            what = f"torch.distributed.{self.name} is waiting for other ranks"
            wait_until(lambda: self.advance(block=False), what, seconds)
        self.advance()
        if self.error is not None:
            raise self.error

    def _finish(self, block: bool) -> bool:
        while self.requests:
            request = self.requests[0]
            if not (request.Wait if block else request.Test)(self.status):
                return False
            del self.requests[0]
        if self.ending:
            self.ending()
            self.ending = None
        return True


@untraced
class HostWork(dist.Work):
    """`route` is that of the group's collectives. Messages end in any order, so they have none."""

    def __init__(self, pending: Pending, result: list[torch.Tensor], route: Route | None) -> None:
        super().__init__()
        self._pending, self._result, self._route = pending, result, route
        self._future: torch.futures.Future[Any] | None = None

    def __del__(self) -> None:
        """The call goes on, and its requests must still be retired."""
        pending = self._pending
        if pending.is_done or self._future is not None or sys.is_finalizing():
            return
        if self._route or pending.ending:
            (self._route or Route()).follow(pending.advance)
        elif not MPI.Is_finalized():
            with suppress(Error):  # in a forked child
                for request in pending.requests:
                    request.Free()

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else 0
        if is_profiling() and self._pending.name:
            with span("wait", []):
                self._pending.wait(seconds)
        else:
            self._pending.wait(seconds)
        return True

    def synchronize(self) -> None:
        self._pending.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        return self._pending.advance(block=False)

    def is_success(self) -> bool:
        return self.is_completed() and self._pending.error is None

    def exception(self) -> Exception | None:
        return self._pending.error

    def result(self) -> list[torch.Tensor]:
        self._pending.wait()
        return self._result

    def _source_rank(self) -> int:
        self._pending.wait()
        return self._pending.status.source

    source_rank = _source_rank

    def get_future(self) -> torch.futures.Future[Any]:
        if self._future is None:
            pending, result = self._pending, self._result

            def outcome(_: object) -> list[torch.Tensor]:
                pending.wait()
                return result

            # Only a callback's exception is a failure to C++ waiters, such as DDP's.
            over: torch.futures.Future[None] = torch.futures.Future()
            self._future = over.then(outcome)
            if pending.is_done:
                over.set_result(None)
            else:
                (self._route or Route()).follow(pending.advance, lambda: over.set_result(None))
        return self._future


def finished(result: list[torch.Tensor]) -> HostWork:
    pending = Pending("", [], None)
    pending.advance()
    return HostWork(pending, result, None)
