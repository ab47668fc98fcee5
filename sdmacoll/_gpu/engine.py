"""What the hardware and proxy engines have in common."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, TypeVar, cast

from .discovery import load, on_device
from .errors import GpuError, QueueError
from .runtime import Runtime

E = TypeVar("E", bound="Engine")

CLOSE_SECONDS = 5.0

_lock = threading.Lock()
_open: dict[tuple[type[Any], int], "Engine"] = {}


class Engine(ABC):
    """Gives one device's kernels queues that lead to GPUs. Get one with `of`."""

    name: ClassVar[str]

    def __init__(self, runtime: Runtime, device: int) -> None:
        self.runtime = runtime
        self.device = device
        self._owner = os.getpid()
        self._closed = False
        self._lock = threading.RLock()
        self._queues: dict[str, int] = {}

    @classmethod
    def of(cls: type[E], device: int) -> E:
        """The process's engine of this kind for `device`, which all communicators share."""
        runtime = load()
        with _lock:
            engine = _open.get((cls, device))
            if engine is None or engine._closed:
                with on_device(runtime, device):
                    engine = _open[cls, device] = cls(runtime, device)
            return cast(E, engine)

    def queue_to(self, pci_bus_id: str) -> int:
        """The address, for kernels, of the sdmacoll::Queue that leads to that GPU."""
        key = pci_bus_id.lower()
        with self._working():
            if key not in self._queues:
                try:
                    self._queues[key] = self._create_queue(key)
                except MemoryError as error:
                    raise QueueError(f"no memory for a queue to {key}: {error}") from None
            return self._queues[key]

    def fault(self) -> str | None:
        """Why the engine no longer works, if that is known."""
        if self._owner != os.getpid():
            return f"it belongs to process {self._owner}, not to this forked child"
        return "it is closed" if self._closed else None

    def close(self) -> None:
        """Release the queues. No kernel may still use them, or this waits for it."""
        if self._owner != os.getpid():
            return
        with self._lock:
            if not self._closed:
                self._closed = True
                # A GPU that has faulted refuses every call, and the process's end frees the rest.
                with suppress(GpuError, MemoryError), on_device(self.runtime, self.device):
                    self._release()

    @contextmanager
    def _working(self) -> Iterator[None]:
        self._require_usable()  # before the lock, which a child may inherit held
        with self._lock:
            self._require_usable()
            with on_device(self.runtime, self.device):
                yield

    def _require_usable(self) -> None:
        if fault := self.fault():
            raise QueueError(f"the {self.name} engine of GPU {self.device} is unusable: {fault}")

    @abstractmethod
    def _create_queue(self, pci_bus_id: str) -> int: ...

    @abstractmethod
    def _release(self) -> None: ...


def close_all() -> None:
    for engine in list(_open.values()):
        engine.close()
