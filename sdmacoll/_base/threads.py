"""Background threads, which leave the program's signals to the program's own."""

import signal
import threading
from collections.abc import Callable
from typing import Any

from .errors import Error

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}


def is_exiting() -> bool:
    """From the exit handlers on, when threads may no longer start or run."""
    return not threading.main_thread().is_alive()


def start_thread(target: Callable[..., None], name: str, *arguments: Any) -> None:
    thread = threading.Thread(target=target, name=f"sdmacoll-{name}", args=arguments, daemon=True)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)  # inherited
    try:
        thread.start()
    except RuntimeError as error:
        raise Error(f"this call needs a background thread, which did not start: {error}") from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
