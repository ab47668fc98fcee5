"""A process's forks and its end, and the memory that must last until then.

Modules register their hooks here. At the end, in order:

1. `at_failure`, if an uncaught exception or `sys.exit` with an error is ending the program.
2. `at_exit`, latest first, among the program's own exit handlers.
3. `at_finalize`, at the start of MPI.Finalize, if the program calls that itself.

In a forked child, `after_fork` lets go of the parent's state. The allocator's handlers are in C.
"""

import atexit
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

Hook = Callable[[], object]

_kept: list[object] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_kept))  # MPI is finalized after modules are cleared
_failure_hooks: list[Callable[[str], object]] = []
_finalize_hooks: list[Hook] = []
_failure: str | None = None


def keep(*objects: object) -> None:
    """For ever: a peer, a GPU or MPI may yet write to their memory."""
    _kept.extend(objects)


def after_fork(hook: Hook) -> None:
    os.register_at_fork(after_in_child=hook)


def at_failure(hook: Callable[[str], object]) -> None:
    """It gets the cause, such as "sys.exit(3)"."""
    _failure_hooks.append(hook)


def at_exit(hook: Hook) -> None:
    atexit.register(_run_at_exit, hook)


def at_finalize(hook: Hook, *, first: bool = False) -> None:
    _finalize_hooks.insert(0 if first else len(_finalize_hooks), hook)


def failure() -> str | None:
    """Why the program is ending with an error, if it is."""
    return _failure


def run_finalize_hooks() -> None:
    for hook in _finalize_hooks:
        hook()


def cause_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def _run_at_exit(hook: Hook) -> None:
    if (error := getattr(sys, "last_value", None)) is not None:
        _fail(cause_of(error))
    hook()


def _fail(cause: str) -> None:
    global _failure
    if _failure is None:
        _failure = cause
        for hook in _failure_hooks:
            hook(cause)


class _Witness:
    """Goes with its SystemExit. If no frame is left by then, nothing has caught that, or else it
    was the context of a later one."""

    exits = 0  # the main thread's calls so far

    def __init__(self, report: Callable[[], None]) -> None:
        self._report, self._number = report, self.exits

    def __del__(self) -> None:
        is_last = self._number == self.exits
        if is_last and sys and not sys.is_finalizing() and sys._getframe().f_back is None:
            self._report()


def watch_sys_exit() -> None:
    """No exit handler is told the status. This learns it before the program's variables go."""
    leave = sys.exit

    @functools.wraps(leave)
    def watched(status: str | int | None = None, /) -> NoReturn:
        try:
            leave(status)
        except SystemExit as error:
            if threading.current_thread() is threading.main_thread():
                _Witness.exits += 1
                if error.code not in (None, 0):
                    call = f"sys.exit({status!r})"
                    vars(error)["_witness"] = _Witness(functools.partial(_fail, call))
            raise

    sys.exit = watched
