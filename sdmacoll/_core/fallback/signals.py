"""Keeps signal handlers from seeing a buffer that MPI has partly written.

These calls are Python code, in which the interpreter runs handlers wherever it likes. So the
program's are set aside meanwhile. Python's own for Ctrl-C is not, since it looks at nothing.
"""

import _signal  # type: ignore[import-not-found]  # `signal` spends microseconds on each enum
import threading
import time
from types import FrameType
from typing import Any

_NUMBERS = sorted(_signal.valid_signals())
_STALLED_SECONDS = 2.0


class HeldSignals:
    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._pending: dict[int, FrameType | None] = {}
        self._since = 0.0

    def __enter__(self) -> None:
        handlers = list(map(_signal.getsignal, _NUMBERS))
        is_only_ctrl_c = list(filter(callable, handlers)) == [_signal.default_int_handler]
        if is_only_ctrl_c or threading.current_thread() is not threading.main_thread():
            return
        self._since = time.monotonic()
        for number, handler in zip(_NUMBERS, handlers, strict=True):
            if callable(handler) and handler is not _signal.default_int_handler:
                self._handlers[number] = _signal.signal(number, self._pending.__setitem__)

    def __exit__(self, *_: object) -> None:
        while self._handlers:
            _signal.signal(*self._handlers.popitem())
        while self._pending:
            number, frame = self._pending.popitem()
            _signal.getsignal(number)(number, frame)

    def note_progress(self) -> None:
        self._since = time.monotonic()

    def release_if_stalled(self) -> None:
        if time.monotonic() > self._since + _STALLED_SECONDS:
            self.__exit__()
