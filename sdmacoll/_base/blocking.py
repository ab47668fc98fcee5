"""MPI calls that can block. A thread makes them, so that their wait can end."""

import atexit
import os
import threading
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from mpi4py import MPI
from mpi4py.run import set_abort_status

from .threads import start_thread

T = TypeVar("T")

_LONGEST_TEST = 0.01
_LONGEST_RETURN = 0.5  # of a call that was told to stop, unless MPI holds it


class Testable(Protocol):
    def Test(self) -> bool: ...


Wait = Callable[[Testable], None]


class _Call(Generic[T]):
    result: T
    error: BaseException | None = None

    def __init__(self, comm: MPI.Comm) -> None:
        self.handle, self.done = comm.handle, threading.Event()

    def run(self, action: Callable[[], T]) -> None:
        _running.add(self)
        try:
            self.result = action()
        except BaseException as error:
            self.error = error
        _running.discard(self)
        self.done.set()

    def Test(self) -> bool:
        while not self.done.wait(_LONGEST_TEST):
            if self in _running:  # until then, the waiter must not go on to poke MPI
                return False
        return True


_running: set[_Call] = set()  # type: ignore[type-arg]


def uses_thread(comm: MPI.Comm) -> bool:
    return MPI.Query_thread() == MPI.THREAD_MULTIPLE and bool(comm) and comm.size > 1


def call_blocking(
    comm: MPI.Comm, action: Callable[[], T], wait: Wait, stop: Callable[[], None] | None = None
) -> T:
    """`action` is collective over `comm`. If `wait` raises, it goes on in the background, unless
    `stop` can make it return."""
    if not uses_thread(comm):
        return action()
    call = _Call[T](comm)
    try:
        start_thread(call.run, "set-up", action)
        wait(call)
    except BaseException:
        if stop:
            stop()
            call.done.wait(_LONGEST_RETURN)
        raise
    if call.error is not None:
        raise call.error
    return call.result


def is_any_running() -> bool:
    return bool(_running)


def is_in_use(comm: MPI.Comm) -> bool:
    """By a call that was given up on. MPI would crash if the handle were freed."""
    return any(call.handle == comm.handle for call in list(_running))


@atexit.register
def _avoid_finalize() -> None:
    """MPI_Finalize would pull MPI from under such a call."""
    if _running:
        set_abort_status(1)


os.register_at_fork(after_in_child=_running.clear)
