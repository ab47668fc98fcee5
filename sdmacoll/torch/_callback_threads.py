"""Threads that wait for calls on the program's behalf, so that futures complete by themselves."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable

from .._base import lifecycle
from .._base.threads import start_thread

_LAST_CALLBACKS_SECONDS = 10.0

Action = Callable[[], object]


class Route:
    """Calls that end in order, so that one thread at a time can wait for them all.

    It hands the next to another thread before it reports, because a future's callback may itself
    wait for a later call, as DDP's PowerSGD hook does.
    """

    def __init__(self) -> None:
        self._calls: deque[tuple[Action, Action | None]] = deque()
        self._is_served = threading.Lock()

    def follow(self, wait: Action, report: Action | None = None) -> None:
        """It never blocks, so a finalizer may call it."""
        self._calls.append((wait, report))
        self._dispatch()

    def _dispatch(self) -> None:
        while self._calls and not _pool.is_dismissed and self._is_served.acquire(blocking=False):
            if self._calls:
                return _pool.run(self._serve)
            self._is_served.release()
        return None

    def _serve(self) -> None:
        wait, report = self._calls.popleft()
        try:
            wait()
        finally:
            self._is_served.release()
            self._dispatch()
            if report:
                _pool.report(report)


class _Pool:
    """Not a ThreadPoolExecutor, whose exit hook would wait for a call that never ends."""

    def __init__(self) -> None:
        self.is_dismissed = False
        self._errands: queue.SimpleQueue[Action] = queue.SimpleQueue()
        self._idle: list[None] = []  # an item for each idle thread
        self._reporting: list[None] = []

    def run(self, errand: Action) -> None:
        try:
            self._idle.pop()
        except IndexError:
            start_thread(self._work, "callback_thread")
        self._errands.put(errand)

    def report(self, report: Action) -> None:
        self._reporting.append(None)
        try:
            if not self.is_dismissed:
                report()
        finally:
            self._reporting.pop()

    def dismiss(self) -> None:
        """A thread that is inside torch's C++ when the interpreter stops aborts the process."""
        self.is_dismissed = True
        deadline = time.monotonic() + _LAST_CALLBACKS_SECONDS
        while self._reporting and time.monotonic() < deadline:
            time.sleep(1e-3)

    def forget_parent(self) -> None:
        self.is_dismissed, self._reporting = True, []

    def _work(self) -> None:
        while True:
            self._errands.get()()
            self._idle.append(None)


_pool = _Pool()
lifecycle.at_exit(_pool.dismiss)
lifecycle.after_fork(_pool.forget_parent)
