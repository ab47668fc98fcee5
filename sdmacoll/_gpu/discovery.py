"""Finds the one GPU runtime of this process."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from . import libraries, remedies
from .errors import NoGpuError
from .runtime import Runtime

_lock = threading.Lock()
_runtime: Runtime | None = None
_owner = 0


def load() -> Runtime:
    """Return the process's runtime, or raise NoGpuError with the reason and the remedy."""
    global _runtime, _owner
    if _runtime is None:
        with _lock:
            if _runtime is None:
                _owner = os.getpid()
                _runtime = _find()
    if _owner != os.getpid():
        raise NoGpuError(
            f"process {_owner} started the GPU runtime, which its forked child cannot use. "
            'Start the child with multiprocessing\'s "spawn" method.'
        )
    return _runtime


@contextmanager
def on_device(runtime: Runtime, device: int) -> Iterator[None]:
    """Do set-up work on `device`, without spoiling a graph capture or the caller's choice."""
    previous = runtime.chosen_device()
    runtime.set_device(device)
    mode = runtime.exchange_capture_mode()
    try:
        yield
    finally:
        runtime.exchange_capture_mode(mode)
        if previous >= 0:
            runtime.set_device(previous)


def _find() -> Runtime:
    reasons = []
    for vendor, names in (("amd", libraries.hip_runtime()), ("nvidia", libraries.cuda_driver())):
        failures = []
        for name in names:
            try:
                return Runtime(vendor, name)
            except OSError as error:
                failures.append(error)
            except NoGpuError as error:
                reasons.append(f"{error}. {remedies.NO_DEVICE[vendor]}")
                break
        else:
            reasons.append(f"{failures[0]}. {remedies.INSTALL[vendor]}")
    raise NoGpuError("no GPU is usable. " + " ".join(reasons))
