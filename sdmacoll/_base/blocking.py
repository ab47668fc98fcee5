"""MPI calls that can block. A thread makes them, so that their wait can end."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Generic, Protocol, TypeVar

from mpi4py import MPI
from mpi4py.run import set_abort_status

from . import lifecycle
from .threads import is_exiting, start_thread

T = TypeVar("T")

_LONGEST_TEST = 0.01
_LAST_CHANCE = 2.0  # for a call to end, or for peers to say why the job is ending


class Testable(Protocol):
    def Test(self) -> bool: ...


Wait = Callable[[Testable], None]


class _Call(Generic[T]):
    result: T
    error: BaseException | None = None

    def __init__(self, comm: MPI.Comm, action: Callable[[], T]) -> None:
        self.handle, self.action, self.done = comm.handle, action, threading.Event()

    def run(self) -> None:
        try:
            self.result = self.action()
        except BaseException as error:
            self.error = error
        _idle_threads.release()
        running_calls.discard(self)
        self.done.set()

    def Test(self) -> bool:
        return self.done.wait(_LONGEST_TEST)


running_calls: set[_Call[Any]] = set()
# Threads are kept for later calls, since UCX never frees what it has for one that ends.
_queue: SimpleQueue[_Call[Any]] = SimpleQueue()
_idle_threads = threading.Semaphore(0)


def _serve() -> None:
    while True:
        _queue.get().run()


def _forget_threads() -> None:
    global _queue, _idle_threads
    running_calls.clear()
    _queue, _idle_threads = SimpleQueue(), threading.Semaphore(0)


def uses_thread(comm: MPI.Comm) -> bool:
    has_peers = bool(comm) and comm.size > 1
    return MPI.Query_thread() == MPI.THREAD_MULTIPLE and has_peers and not is_exiting()


def call_blocking(comm: MPI.Comm, action: Callable[[], T], wait: Wait) -> T:
    """`action` is collective over `comm`. If `wait` raises, it goes on in the background."""
    if not uses_thread(comm):
        return action()
    call = _Call(comm, action)
    if not _idle_threads.acquire(blocking=False):
        start_thread(_serve, "set-up")
    running_calls.add(call)
    _queue.put(call)
    wait(call)
    if call.error is not None:
        raise call.error
    return call.result


def is_in_use(comm: MPI.Comm) -> bool:
    """By a call that was given up on. MPI would crash if the handle were freed."""
    return bool(running_calls) and comm.handle in [call.handle for call in list(running_calls)]


def _avoid_finalize() -> None:
    """MPI_Finalize would pull MPI from under such a call."""
    for call in list(running_calls):
        call.done.wait(_LAST_CHANCE)
    if running_calls:
        set_abort_status(1)


lifecycle.at_exit(_avoid_finalize)
lifecycle.after_fork(_forget_threads)
