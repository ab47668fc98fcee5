"""A context's worker as users see it, and its receives, which belong to no connection."""

import asyncio
from collections.abc import Sequence
from typing import Any, SupportsIndex

from .._ucx import abi
from . import _lifeline
from ._driver import Driver, PendingRequest
from ._mailbox import Mailbox, TagProbeResult
from ._tags import shared
from ._worker_address import UCXAddress, sealed
from .exceptions import UCXCloseError, UCXConnectionResetError


class _AnyPeer:
    """The source of a mailbox that has no connection to abort, or to lose."""

    peer = "a peer"

    def __init__(self, driver: Driver) -> None:
        self.driver = driver

    def check_readable(self) -> None:
        self.driver.attach()

    def start(self, completion: tuple[int, int, int]) -> PendingRequest:
        return self.driver.track(completion)

    async def wait(self, operation: PendingRequest, group: Sequence[PendingRequest] = ()) -> None:
        """A transfer that has begun is seen to its end, since UCX has the buffer until then."""
        cancellation = None
        while operation.request_id:
            try:
                await operation.ended()
            except asyncio.CancelledError as error:
                cancellation = error
                self.driver.withdraw(operation)
        if cancellation:
            raise cancellation

    def was_read(self, tag: int) -> None:
        """Flow control asks about a connection's own receives only."""

    def error(self, status: int = 0) -> ConnectionError:
        if self.driver.closed:
            return UCXCloseError("the context is closed; make another to receive again")
        return UCXConnectionResetError(f"the message's sender was lost ({abi.status_text(status)})")


class Worker:
    """The two `enable_` attributes repeat the context's arguments, which have no effect."""

    def __init__(
        self,
        driver: Driver,
        limit: int,
        enable_delayed_submission: bool,
        enable_python_future: bool,
    ) -> None:
        self.enable_delayed_submission = enable_delayed_submission
        self.enable_python_future = enable_python_future
        self._driver = driver
        self._lifeline = b""
        self._mailbox = Mailbox(_AnyPeer(driver), limit)

    @property
    def address(self) -> UCXAddress:
        self._driver.enter()  # peers that are given it will need answers
        packed = self._driver.worker.address()
        self._lifeline = self._lifeline or _lifeline.hold(self._driver)
        return sealed(packed, self._lifeline)

    @property
    def handle(self) -> int:
        return self._driver.worker.pointer()

    @property
    def info(self) -> str:
        return self._driver.worker.info()

    def progress(self) -> bool:
        """Move what can be moved now, and return whether anything was."""
        return self._driver.progress()

    def tag_probe(self, tag: SupportsIndex, remove: bool = False) -> TagProbeResult:
        return self._mailbox.probe(shared(tag), remove)

    async def recv(self, buffer: Any, tag: SupportsIndex) -> Any:
        return await self._mailbox.receive(shared(tag), buffer)
