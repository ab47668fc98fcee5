"""Progresses one worker on an event loop, in each of the progress modes.

In every mode the loop polls for a moment after any activity, since an answer often follows at once.
Then "blocking" sleeps on UCX's descriptor. "thread" does too, and adds a thread that takes over
whenever the loop is not polling, so that transfers go on while Python is busy.
"""

import asyncio
import atexit
import os
import select
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Protocol

from .._ucx import abi
from .._ucx.context import Context
from .._ucx.request_table import RequestTable
from .._ucx.worker import Worker

MODES = ("thread", "blocking", "polling", "thread-polling")

_LINGER_SECONDS = 200e-6
_CALLS_PER_TURN = 64
_TAKE_OVER_MILLISECONDS = 2
_NAP_MILLISECONDS = 10
_FAREWELL_SECONDS = 0.5  # for what was sent to leave, when the context closes
_HAND_OVER_SECONDS = 2.0  # for another thread's loop to close the context

_open: set["Driver"] = set()


class Member(Protocol):
    """A connection or a listener."""

    in_use: bool

    def close(self) -> None: ...
    def abort(self) -> None: ...


class PendingRequest:
    """It has ended once `request_id` is 0, and `then` is called at that moment."""

    __slots__ = ("length", "request_id", "status", "then", "waiter")

    def __init__(self, request_id: int, status: int, length: int) -> None:
        self.request_id, self.status, self.length = request_id, status, length
        self.waiter: asyncio.Future[None] | None = None
        self.then: Callable[[PendingRequest], None] | None = None

    def ended(self) -> asyncio.Future[None]:
        self.waiter = asyncio.get_running_loop().create_future()
        return self.waiter


class Driver:
    def __init__(self, options: dict[str, str], mode: str) -> None:
        for other in list(_open):  # a child inherits UCX's state, but not the thread that connects
            other._check_process()
        self.context = Context(("tag", "stream", "wakeup"), options)
        try:
            self.worker = Worker(self.context)
            self.requests = RequestTable(self.worker)
        except BaseException:
            self.context.close()
            raise
        self.loop: asyncio.AbstractEventLoop | None = None
        self.members: set[Member] = set()
        self.on_attach: set[Callable[[], None]] = set()
        self.on_close: list[Callable[[], None]] = []
        self.closed = False
        self._owner = os.getpid()
        self._descriptor = self.worker.fileno()
        self._pending: dict[int, PendingRequest] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._never_sleeps = mode.endswith("polling")
        self._polling = self._active = False
        self._sleep_at = 0.0
        self._polls = self._calls = 0
        self._nap: asyncio.TimerHandle | None = None
        self._thread: threading.Thread | None = None
        self._thread_serves = False
        if mode.startswith("thread"):
            self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            self._thread = threading.Thread(target=self._stand_in, name="sdmacoll.ucx", daemon=True)
            self._thread.start()
        _open.add(self)
        atexit.register(self.close)

    def attach(self) -> asyncio.AbstractEventLoop:
        """Serve the running loop."""
        loop = asyncio.get_running_loop()
        if loop is not self.loop:
            self.check_owner()
            self._detach()
            if not self.closed:
                self.loop, self._polling = loop, False
                loop.add_reader(self._descriptor, self._resume)
                self.wake()
                for callback in list(self.on_attach):
                    callback()
        return loop

    def enter(self) -> None:
        """Begin a call that works with or without a running loop."""
        self.check_owner()
        if asyncio._get_running_loop():
            self.attach()

    def progress(self) -> bool:
        """Take a turn at a user's request."""
        self.enter()
        if self.closed:
            return False
        self.wake()  # a turn spoils the arming
        return self.turn()

    def check_owner(self) -> None:
        self._check_process()
        if self._runs_elsewhere():
            raise RuntimeError(
                "this context serves another thread's event loop; use that loop's "
                "call_soon_threadsafe, or give each thread an ApplicationContext of its own"
            )

    def _runs_elsewhere(self) -> bool:
        loop = self.loop
        return loop is not None and loop.is_running() and loop is not asyncio._get_running_loop()

    def _check_process(self) -> None:
        if os.getpid() != self._owner:
            raise RuntimeError(
                f"process {self._owner} forked with a context open, so UCX cannot work here. "
                'Start the child with multiprocessing\'s "spawn" method.'
            )

    def _detach(self) -> None:
        loop, self.loop = self.loop, None
        if loop and not loop.is_closed():
            loop.remove_reader(self._descriptor)

    def track(
        self, completion: tuple[int, int, int], then: Callable[[PendingRequest], None] | None = None
    ) -> PendingRequest:
        """`then` is called only if the operation has not ended yet."""
        operation = PendingRequest(*completion)
        if operation.request_id:
            operation.then = then
            self._pending[operation.request_id] = operation
        self.wake()  # whatever was started may need progress, and has spoilt the arming
        return operation

    def follow(
        self, completion: tuple[int, int, int], then: Callable[[PendingRequest], None]
    ) -> PendingRequest:
        operation = self.track(completion, then)
        if not completion[0]:
            then(operation)
        return operation

    def loop_is_overdue(self) -> bool:
        """Count a call. One that ends at once never yields, and others must have their turn."""
        self._calls += 1
        if self._calls < _CALLS_PER_TURN:
            return False
        self._calls = 0
        return True

    def withdraw(self, operation: PendingRequest, abandon: bool = False) -> None:
        """End it as cancelled, if UCX has not started it."""
        if operation.request_id and self.requests.withdraw(operation.request_id, abandon):
            self._end(operation.request_id, abi.CANCELED, 0)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """On the loop that is served, which need not be running just now."""
        task = (self.loop or asyncio.get_running_loop()).create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def from_finalizer(self, action: Callable[[], None]) -> None:
        """A finalizer may run on any thread, and in the middle of anything."""
        if os.getpid() == self._owner and self.loop:
            with suppress(RuntimeError):  # the loop is closed
                self.loop.call_soon_threadsafe(action)
                return
        self.on_attach.add(action)

    def wake(self) -> None:
        self._active = True
        if not self._polling:
            self._resume()

    def _resume(self) -> None:
        """The descriptor stays readable until it is armed again, so that is no sign of activity."""
        if not self._polling and self.loop and not self.loop.is_closed():
            self._polling = True
            self._polls += 1
            if self._nap:
                self._nap.cancel()
                self._nap = None
                self.loop.add_reader(self._descriptor, self._resume)
            self.loop.call_soon(self._poll, self.loop)
            if self._thread_serves:
                os.eventfd_write(self._bell, 1)

    def turn(self) -> bool:
        ended = self.requests.turn()
        for completion in ended or ():
            self._end(*completion)
        return ended is not None

    def _end(self, request_id: int, status: int, length: int) -> None:
        operation = self._pending.pop(request_id)
        operation.request_id, operation.status, operation.length = 0, status, length
        waiter, then, operation.then = operation.waiter, operation.then, None
        if waiter and not waiter.done() and not waiter.get_loop().is_closed():
            waiter.set_result(None)
        if then:
            then(operation)

    def _poll(self, loop: asyncio.AbstractEventLoop) -> None:
        if loop is not self.loop:
            return
        self._polls += 1
        self._calls = 0
        try:
            if self.turn() or self._active:
                self._active = False
                self._sleep_at = time.monotonic() + _LINGER_SECONDS
            elif self._never_sleeps or time.monotonic() < self._sleep_at:
                os.sched_yield()  # the peer may be waiting for this core
            elif self.requests.arm():
                self._polling = False
            elif self.requests.jammed():
                self._polling = False
                loop.remove_reader(self._descriptor)
                self._nap = loop.call_later(_NAP_MILLISECONDS / 1000, self._resume)
        finally:
            if self._polling:
                loop.call_soon(self._poll, loop)

    def _stand_in(self) -> None:
        bell = select.poll()
        bell.register(self._bell, select.POLLIN)
        while not self.closed:
            polls = self._polls
            bell.poll(_TAKE_OVER_MILLISECONDS)
            with suppress(BlockingIOError):
                os.eventfd_read(self._bell)
            self._thread_serves = True  # before the test below, so that no wake() goes unheard
            while polls == self._polls and not self.closed:
                if not self.requests.serve(self._bell, _NAP_MILLISECONDS):
                    break
                if loop := self.loop:
                    with suppress(RuntimeError):  # the loop is closed
                        loop.call_soon_threadsafe(self.wake)
            self._thread_serves = False

    def release(self) -> None:
        """Close, from a finalizer."""
        if self.loop and self.loop.is_running():
            self.from_finalizer(self.close)
        elif threading.current_thread() is not self._thread:
            self.close()

    def close(self) -> None:
        if self.closed or os.getpid() != self._owner:
            return
        if self._runs_elsewhere():  # such as at exit, with the loop in a daemon thread
            done = threading.Event()
            self.from_finalizer(self.close)
            self.from_finalizer(done.set)
            done.wait(_HAND_OVER_SECONDS)
            return
        self.closed = True
        _open.discard(self)
        atexit.unregister(self.close)
        self._detach()
        if self._thread:
            os.eventfd_write(self._bell, 1)
            self._thread.join()
            os.close(self._bell)
        for member in list(self.members):
            member.close()
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while self.members and time.monotonic() < deadline:
            if not self.turn():
                time.sleep(1e-4)
        for member in list(self.members):
            member.abort()
        while self.turn():
            pass
        for operation in list(self._pending.values()):
            self.withdraw(operation, abandon=True)
        self.context.close()
        for callback in self.on_close:
            callback()
