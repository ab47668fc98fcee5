"""Asynchronous collectives on GPU tensors. As with NCCL, they run on a side stream."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._core.runtime.wait import wait_until
from ._quirks import untraced
from ._work import renamed


@untraced
class StreamWork(dist.Work):
    """All that is on `side` now. It uses `tensors`, and `check` raises what the GPU reports."""

    def __init__(
        self,
        name: str,
        side: torch.cuda.Stream,
        tensors: list[torch.Tensor],
        result: list[torch.Tensor],
        check: Callable[[], None],
    ) -> None:
        super().__init__()
        self._name, self._side, self._tensors, self._result = name, side, tensors, result
        self._check = check
        self._error: Exception | None = None
        self._future: torch.futures.Future[Any] | None = None
        self._event = side.record_event()

    def __del__(self) -> None:
        """Nobody has waited, so torch's allocator must, before it reuses the memory."""
        for tensor in self._tensors:
            if tensor.untyped_storage().nbytes():
                tensor.record_stream(self._side)

    def with_earlier(self, works: list["StreamWork"]) -> "StreamWork":
        """One work for them all, as they are on one stream."""
        for work in reversed(works):
            self._tensors, work._tensors = work._tensors + self._tensors, []
            self._result = work._result + self._result
        return self

    def wait(self, timeout: timedelta | None = None) -> bool:
        """The current stream waits. So does the host, but only if there is a timeout."""
        if timeout:
            what = f"torch.distributed.{self._name} is waiting for other ranks"
            wait_until(self._event.query, what, timeout.total_seconds())
        torch.cuda.current_stream(self._side.device).wait_event(self._event)
        self._tensors = []
        if error := self.exception():
            raise error
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> Exception | None:
        try:
            self._check()
        except Exception as error:
            self._error = self._error or renamed(error, self._name)
        return self._error

    def result(self) -> list[torch.Tensor]:
        return self._result

    def get_future(self) -> torch.futures.Future[Any]:
        """It is complete at once, and makes the streams of those who use it wait."""
        if error := self.exception():
            raise error
        if self._future is None:
            with torch.cuda.stream(self._side):
                self._future = torch.futures.Future(devices=[self._side.device])
                self._future.set_result(self._result)
        return self._future
