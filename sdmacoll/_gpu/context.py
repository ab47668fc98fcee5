"""The one GPU that a process communicates from, and what its calls borrow there."""

import functools
import struct
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from .._base import lifecycle
from .._memory import pool
from . import remedies
from .device import Device
from .discovery import load, on_device
from .heap import Block, Heap
from .kernels import are_loaded, kernels
from .marks import Mark, Marks
from .runtime import Runtime

_MARK_BYTES = 8
_PAGE_BYTES = 4096
_LARGEST_GRAIN = 64 << 20


class Pinned:
    """Zero-filled host memory that peers can map and our kernels can reach. Keep it while they may,
    since it is reused once it is dropped."""

    def __init__(self, block: pool.Block, for_kernels: int, spares: list[pool.Block]) -> None:
        self.block, self.for_kernels, self._spares = block, for_kernels, spares

    def __del__(self) -> None:
        self._spares.append(self.block)


class Gpu:
    """Nothing is given back to the runtime, since that can wait for kernels that wait for peers."""

    def __init__(self, runtime: Runtime, ordinal: int) -> None:
        self.runtime, self.ordinal = runtime, ordinal
        self.bus = runtime.pci_bus_id(ordinal)
        with self.current():
            self.device = Device(runtime, ordinal)
        self.heap = Heap(self.device, self.hold, self.reclaim)
        self.spare_events: list[int] = []
        self.spare_streams: list[int] = []
        self.marks = Marks(self.take_pinned)
        self._pins: dict[int, int] = {}  # host addresses, and the same for kernels
        self._spare_pinned: defaultdict[int, list[pool.Block]] = defaultdict(list)
        self._waiting: list[tuple[Callable[[], bool], Callable[[], None]]] = []
        self._captured: list[Any] = []
        self._reclaiming = threading.Lock()

    def current(self) -> AbstractContextManager[None]:
        return on_device(self.runtime, self.ordinal)

    @functools.cached_property
    def kernels(self) -> dict[str, int]:
        return dict(kernels(self.ordinal))

    def allocate(self, nbytes: int, stream: Any = None) -> Block:
        with self.current():
            return self.heap.allocate(nbytes, stream)

    def allocate_shared(self, nbytes: int, stream: Any = None) -> Block:
        block = self.allocate(nbytes, stream)
        remedy = remedies.EXPORT[self.runtime.vendor]
        self.runtime.check(self.heap.export_code, "exporting GPU memory", remedy)
        return block

    def take_pinned(self, nbytes: int) -> Pinned:
        # Few sizes, so that all are reused.
        grain = min(max(_PAGE_BYTES, 1 << nbytes.bit_length() >> 4), _LARGEST_GRAIN)
        size = -(-max(nbytes, 1) // grain) * grain
        spares = self._spare_pinned[size]
        try:
            block = spares.pop()
            np.asarray(block)[:] = 0
        except IndexError:
            block = pool.allocate_for_ever(size)
        return Pinned(block, self.pin(block.address, size), spares)

    def pin(self, address: int, nbytes: int) -> int:
        """The address for kernels of a block that `take_pinned` gave, here or in a peer."""
        if address not in self._pins:
            with self.current():
                self._pins[address] = self.runtime.host_register(address, nbytes)
        return self._pins[address]

    def take_stream(self) -> int:
        try:
            return self.spare_streams.pop()
        except IndexError:
            with self.current():
                return self.runtime.stream_create()

    def take_event(self) -> int:
        try:
            return self.spare_events.pop()
        except IndexError:
            with self.current():
                return self.runtime.event_create()

    def hold(self, stream: int, objects: Any) -> Mark | None:
        """Keep `objects` until the work now on the stream has ended, and return that point. In a
        capture, keep them for ever. Call it with the device current."""
        if self.runtime.stream_is_capturing(stream):
            self._captured.append(objects)
            return None
        mark = self.marks.take()
        if are_loaded(self.ordinal):
            arguments = struct.pack("2Q", mark.for_kernels, 1)
            self.runtime.launch(self.kernels["sdmacoll_clear_words"], 1, 1, stream, arguments)
        else:  # HIP does this on the CPU, after waiting for the stream, where no kernel is ours
            self.runtime.memset_async(mark.for_kernels, 0, _MARK_BYTES, stream)
        self.marks.keep(stream, mark, objects)
        return mark

    def when(self, condition: Callable[[], bool], action: Callable[[], None]) -> None:
        """Run `action` some time after `condition` has come true."""
        self._waiting.append((condition, action))

    def reclaim(self) -> None:
        self.marks.reclaim()
        if not self._reclaiming.acquire(blocking=False):
            return
        try:
            for entry in [entry for entry in self._waiting if entry[0]()]:
                self._waiting.remove(entry)
                entry[1]()
        finally:
            self._reclaiming.release()


_lock = threading.Lock()
_gpu: Gpu | None = None


def this_gpu(ordinal: int | None = None, what: str = "") -> Gpu:
    """The GPU that was current at the first call. `what` is on GPU `ordinal`, and must be on it."""
    global _gpu
    if _gpu is not None and ordinal in (None, _gpu.ordinal):
        return _gpu
    runtime = load()
    with _lock:
        ours = _gpu.ordinal if _gpu else runtime.current_device()
        if ordinal not in (None, ours):
            raise ValueError(
                f"{what} is on GPU {ordinal}, but this process communicates from GPU {ours}, the "
                "one that was current when it first gave sdmacoll a GPU array. Select the rank's "
                "GPU before that, and keep to it"
            )
        if _gpu is None:
            _gpu = Gpu(runtime, ours)
        return _gpu


def _forget_parent() -> None:
    """`load` then refuses the child."""
    global _gpu
    lifecycle.keep(_gpu)
    _gpu = None


lifecycle.after_fork(_forget_parent)
