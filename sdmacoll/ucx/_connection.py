"""The life of one connection: its greeting, its operations, their cancellation, and its end."""

import asyncio
import struct
from collections.abc import Callable, Sequence
from typing import Any

from .._ucx import abi, worker
from . import _lifeline
from ._driver import Driver, PendingRequest
from ._tags import GREETING, digest, fresh, is_ours, reserved
from ._window import Window
from .exceptions import (
    UCXCloseError,
    UCXConnectionResetError,
    UCXEndpointTimeoutError,
    UCXNotConnectedError,
    UCXTimedOutError,
)

GRACE_SECONDS = 0.5  # for a cancelled transfer to end by itself
CLOSE_SECONDS = 10.0
_GOODBYE_SECONDS = 0.25  # for a busy peer to take in the last messages and hang up
_NOTHING = memoryview(bytearray())
UNREAD_BYTES = 16 << 20

# Between sdmacoll peers: what is said, and of which tag. An empty notice says goodbye.
NOTICE = struct.Struct("QQ")
_HELD, _WIDEN, _STAY = range(3)


class Connection:
    def __init__(
        self, driver: Driver, endpoint: worker.Endpoint, peer: str, max_unread: int = UNREAD_BYTES
    ) -> None:
        self.driver, self.peer = driver, peer
        self.pointer = endpoint.pointer()
        self.receive_tag, self.send_tag = fresh(), 0
        # Their unread messages are dropped at the end.
        self.tags_in_use = {self.receive_tag, reserved(self.receive_tag, "notice")}
        self.in_use, self.greeted = True, False
        self.ending: str | None = None  # why no operation can start
        self.lost = False  # the peer ended it, and what had arrived can still be read
        self.has_raised = False  # an operation can fail before UCX reports the end
        self.standing_receives = 0  # operations that always wait, and that no user awaits
        self.on_gone: Callable[[], None] | None = None
        self._endpoint = endpoint
        self._window = Window(max_unread, peer, lambda tag: self._notify(_HELD, tag))
        self._receipts: set[PendingRequest] = set()
        self._unread_tag: int | None = None  # not read since the peer said that it is held on it
        self._operations: set[PendingRequest] = set()
        self._flush: PendingRequest | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._disconnecting = False
        self._gone = asyncio.Event()
        driver.members.add(self)
        self._drop_lifeline: Callable[[], None] | None = None
        self._notices: PendingRequest | None = None
        self._failure = driver.track(driver.requests.watch_failure(endpoint), self._on_hang_up)

    def __str__(self) -> str:
        return f"the connection with {self.peer}"

    def depend_on(self, lifeline: bytes) -> None:
        """For a connection by address, which has neither a greeting nor a goodbye."""

        def on_end() -> None:
            self.driver.progress()  # takes in what the peer sent last
            self._on_hang_up()

        self._drop_lifeline = _lifeline.watch(self.driver, lifeline, on_end)

    async def greet(self, first: bool, seconds: float) -> None:
        """Exchange tags, or abort."""
        late = f"was not answered in {seconds:g} s; if the peer is only slow, raise connect_timeout"
        timer = asyncio.get_running_loop().call_later(seconds, self.abort, late)
        try:
            await self._exchange_tags(first)
            self.greeted = True
        except BaseException as error:
            self.abort()
            if self.ending == late and isinstance(error, ConnectionError):
                raise UCXTimedOutError(f"{self} {late}") from None
            raise
        finally:
            timer.cancel()

    async def _exchange_tags(self, first: bool) -> None:
        ours = memoryview(GREETING.pack(self.receive_tag, digest(self.receive_tag)))
        theirs = bytearray(GREETING.size)
        arrival = self.start(self.driver.requests.receive_stream(self._endpoint, theirs))
        if first:
            await self.send([ours], None)
        await self._succeed(arrival)
        self.send_tag, checksum = GREETING.unpack(theirs)
        if checksum != digest(self.send_tag):
            raise UCXNotConnectedError(
                f"{self.peer} is neither sdmacoll.ucx nor ucxx: bad greeting"
            )
        if not first:
            await self.send([ours], None)
        # UCX drops stream data that is unread when its sender closes, so a client that sent and
        # left at once would never be heard. It waits until the listener has its greeting.
        if is_ours(self.send_tag):
            if first:
                await self.send([_NOTHING], reserved(self.send_tag, "welcome"))
            else:
                welcome = reserved(self.receive_tag, "welcome")
                await self._succeed(self.start(self.driver.requests.receive(_NOTHING, welcome)))
            self._listen()

    def _listen(self) -> None:
        """Act on the notices that have come, and wait for the next."""
        notice, tag = memoryview(bytearray(NOTICE.size)), reserved(self.receive_tag, "notice")

        def hear_and_go_on(arrival: PendingRequest) -> None:
            self._hear(arrival, notice)
            self._listen()

        while not self._disconnecting:
            completion = self.driver.requests.receive(notice, tag)
            self._notices = self.driver.track(completion, hear_and_go_on)
            if self._notices.request_id:
                return
            self._hear(self._notices, notice)

    def _hear(self, arrival: PendingRequest, notice: memoryview) -> None:
        if arrival.status or arrival.length != NOTICE.size:
            self._on_hang_up(arrival)
            return
        kind, tag = NOTICE.unpack(notice)
        if kind == _HELD:
            waits = len(self._operations) > self.standing_receives or self._window.is_holding
            self._notify(_WIDEN if waits and tag == self._unread_tag else _STAY, tag)
            self._unread_tag = tag
        else:
            self._window.answered(kind == _WIDEN)

    def _notify(self, *notice: int) -> bool:
        """Whether the peer reads notices."""
        if is_ours(self.send_tag):
            data = memoryview(NOTICE.pack(*notice)) if notice else _NOTHING
            tag = reserved(self.send_tag, "notice")
            self.driver.track(self.driver.requests.send(self._endpoint, data, tag))
        return is_ours(self.send_tag)

    def was_read(self, tag: int) -> None:
        if tag == self._unread_tag:
            self._unread_tag = None

    async def _succeed(self, operation: PendingRequest) -> None:
        if operation.request_id:
            await operation.ended()
        if operation.status:
            raise self.error(operation.status)

    def error(self, status: int = 0) -> ConnectionError:
        self.has_raised = True
        status = self._endpoint.status or status
        if self.ending is None or self.lost:
            reason = f" ({abi.status_text(status)})" if status not in (0, abi.CANCELED) else ""
            kind = UCXEndpointTimeoutError if status == abi.PEER_SILENT else UCXConnectionResetError
            return kind(f"{self} was closed or lost by the peer{reason}")
        return UCXCloseError(f"{self} {self.ending}")

    def broken(self, fault: str) -> ConnectionError:
        """Abort, as the peer has sent what no sdmacoll would and the two are out of step."""
        self.abort(f"was aborted, because {fault}; check that the peer is sdmacoll.ucx")
        return self.error()

    def check_readable(self) -> None:
        self.driver.attach()
        if self.ending and not self.lost:
            raise self.error()

    def start(self, completion: tuple[int, int, int]) -> PendingRequest:
        operation = self.driver.track(completion, self._on_end)
        if operation.request_id:
            self._operations.add(operation)
            if self.ending:
                self.driver.withdraw(operation, abandon=self._gone.is_set())
        return operation

    async def send(
        self, messages: Sequence[memoryview], tag: int | None, paced: bool = False
    ) -> None:
        """All are started at once, so no other task's message comes between them.

        A `paced` send then waits while the peer has too much unread. Waiting afterwards keeps the
        order, and leaves nothing to undo on cancellation or to deliver on closing.
        """
        self.driver.attach()
        if self.ending:
            raise self.error()
        send, window, operations = self.driver.requests.send, self._window, []
        counted = tag if paced else None
        for data in messages:
            if counted is not None and (cost := window.charge(counted, len(data))):
                operations += self._send_with_receipt(data, counted, cost)
            else:
                operations.append(self.start(send(self._endpoint, data, tag)))
        for operation in operations:
            if operation.request_id:
                await self.wait(operation, operations)
        for operation in operations:
            if operation.status:
                raise self.error(operation.status)
        if counted is not None and window.is_full(counted) and not self.ending:
            await window.hold(counted)
        elif self.driver.loop_is_overdue():  # not before, where a later send could overtake this
            await asyncio.sleep(0)

    def _send_with_receipt(self, data: memoryview, tag: int, cost: int) -> list[PendingRequest]:
        """Send a copy, which nobody need wait for. Returns the operation if it has ended."""

        def confirm(receipt: PendingRequest) -> None:
            self._receipts.discard(receipt)
            self._window.confirm(tag, cost)

        completion = self.driver.requests.send_with_receipt(self._endpoint, bytes(data), tag)
        receipt = self.driver.follow(completion, confirm)
        if not receipt.request_id:
            return [receipt]
        self._receipts.add(receipt)
        return []

    async def wait(self, operation: PendingRequest, group: Sequence[PendingRequest] = ()) -> None:
        """However this ends, UCX is done with the buffers of the operation and of its group."""
        try:
            await operation.ended()
        except asyncio.CancelledError:
            for member in group or [operation]:
                self.driver.withdraw(member)
                if member.request_id:
                    await self.see_out(member.ended())
            raise
        except GeneratorExit:
            self.driver.from_finalizer(self.abort)
            raise

    async def see_out(self, transfer: asyncio.Future[Any]) -> bool:
        """UCX cannot recall a transfer that has begun: it ends soon, or the connection does.

        Returns whether the task was cancelled meanwhile.
        """
        reason = "was aborted, because a cancelled transfer did not end in time"
        timer = asyncio.get_running_loop().call_later(GRACE_SECONDS, self.abort, reason)
        cancelled = False
        while not transfer.done():
            try:
                await asyncio.wait([transfer])
            except asyncio.CancelledError:
                cancelled = True
        timer.cancel()
        return cancelled

    def close(self, seconds: float = CLOSE_SECONDS) -> None:
        """Let transfers that have begun finish, for at most `seconds`, and then disconnect."""
        self.driver.on_attach.discard(self.close)
        if not self._give_up("is closed"):
            return
        late = f"was aborted, because the peer took over {seconds:g} s to let it close"
        self._disconnect_after(seconds, late)
        for operation in list(self._operations):
            self.driver.withdraw(operation)
        self._flush_when_idle()

    def abort(self, reason: str = "was aborted") -> None:
        self.driver.on_attach.discard(self.abort)
        self._give_up(reason)
        if not self._disconnecting:
            self._disconnect()
            self.driver.turn()  # so that the peer is told even if the loop never runs again

    def dropped(self) -> None:
        """The user's Endpoint has been collected."""
        self.in_use = False
        self.driver.from_finalizer(self.close)

    @property
    def is_gone(self) -> bool:
        return self._gone.is_set()

    async def wait_closed(self) -> None:
        await self._gone.wait()

    def _give_up(self, reason: str) -> bool:
        """Whether the connection was open until now."""
        was_open = self.ending is None
        self._window.release()
        if was_open or self.lost:
            self.ending, self.lost, self.in_use = reason, False, False
            if self._gone.is_set():
                self._discard_unread()
        return was_open

    def _disconnect_after(self, seconds: float, reason: str) -> None:
        def expire() -> None:
            self.ending = reason
            self._disconnect()

        if self._timer:
            self._timer.cancel()
        if self.driver.loop and not self.driver.loop.is_closed():
            self._timer = self.driver.loop.call_later(seconds, expire)

    def _on_end(self, operation: PendingRequest) -> None:
        self._operations.discard(operation)
        if self.ending:
            self._flush_when_idle()

    def _flush_when_idle(self) -> None:
        if not (self._operations or self._flush or self._disconnecting):
            # UCX's own disconnection overtakes data, such as the receipt for the peer's last send.
            # A goodbye does not, and the peer hangs up on it.
            self._notify()
            self._flush = self.driver.follow(
                self.driver.requests.flush(self._endpoint), self._flushed
            )

    def _flushed(self, flush: PendingRequest) -> None:
        if flush.status or self._disconnecting or not is_ours(self.send_tag):
            self._disconnect()
        else:
            self._disconnect_after(_GOODBYE_SECONDS, "is closed")

    def _on_hang_up(self, _: PendingRequest | None = None) -> None:
        if self.ending is None:
            self.ending, self.lost, self.in_use = "was lost", True, False
        self._disconnect()

    def _disconnect(self) -> None:
        if self._disconnecting:
            return
        self._disconnecting = True
        self._window.release()
        if self._drop_lifeline:
            self._drop_lifeline()
        for watch in filter(None, [self._failure, self._notices]):
            self.driver.withdraw(watch)
        # Always by force: after an orderly close, UCX keeps the socket until the worker ends.
        self.driver.follow(self.driver.requests.close(self._endpoint, True), self._on_gone)

    def _on_gone(self, _: PendingRequest) -> None:
        self.driver.turn()  # takes in what UCX has completed along with the close
        for operation in [*self._operations, *self._receipts]:
            self.driver.withdraw(operation, abandon=True)
        if self._timer:
            self._timer.cancel()
        if not self.lost:
            self._discard_unread()
        self.driver.members.discard(self)
        callback, self.on_gone = self.on_gone, None
        if callback:
            callback()
        self._gone.set()

    def _discard_unread(self) -> None:
        while self.tags_in_use and not self.driver.closed:
            self.driver.requests.discard(self.tags_in_use.pop())
