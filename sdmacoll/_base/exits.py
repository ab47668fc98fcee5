"""Finds out that `sys.exit` is ending the program with an error, which no exit handler is told."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import NoReturn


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


def watch_exit(report: Callable[[str], None]) -> None:
    """`report` gets the call, before the program's variables go and its exit handlers run."""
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
                    vars(error)["_witness"] = _Witness(functools.partial(report, call))
            raise

    sys.exit = watched
