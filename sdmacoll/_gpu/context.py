"""The one GPU that a process communicates from, and what its calls borrow there."""

import functools
import itertools
import os
import struct
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._memory import pool
from .device import Device
from .discovery import load, on_device
from .heap import Block, Heap
from .kernels import are_loaded, kernels
from .runtime import Runtime

_MARK_BYTES = 8
_MARK_PAGE = 4096


@dataclass(frozen=True)
class Pinned:
    """Zero-filled host memory that peers can map and our kernels can reach."""

    block: pool.Block
    for_kernels: int


class Mark:
    """A point in a stream. The GPU clears a word of pinned memory as it passes.

    An event would not do for a caller's stream: under HIP, asking about one can spoil a capture
    that has begun on the stream since.
    """

    def __init__(self, word: NDArray[np.uint64], for_kernels: int, spares: list[Any]) -> None:
        self._word, self.for_kernels, self._spares = word, for_kernels, spares
        word[0] = 1

    def is_passed(self) -> bool:
        return not self._word[0]

    def __del__(self) -> None:
        if self.is_passed():
            self._spares.append((self._word, self.for_kernels))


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
        self._all_pinned: list[Pinned] = []
        self._spare_pinned: defaultdict[int, list[Pinned]] = defaultdict(list)
        self._in_use: defaultdict[int, deque[tuple[Mark, Any]]] = defaultdict(deque)  # by stream
        self._spare_marks: list[tuple[NDArray[np.uint64], int]] = []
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
        if self.heap.export_error:
            raise type(self.heap.export_error)(str(self.heap.export_error))
        return block

    def take_pinned(self, nbytes: int) -> Pinned:
        block = pool.allocate(nbytes)
        try:
            pinned = self._spare_pinned[block.size].pop()
        except IndexError:
            with self.current():
                pinned = Pinned(block, self.runtime.host_register(block.address, block.size))
            self._all_pinned.append(pinned)  # the pool must not reuse a page that is registered
        np.asarray(pinned.block)[:] = 0
        return pinned

    def give_back(self, pinned: Pinned) -> None:
        self._spare_pinned[pinned.block.size].append(pinned)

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
        mark = self._new_mark()
        if are_loaded(self.ordinal):
            arguments = struct.pack("2Q", mark.for_kernels, 1)
            self.runtime.launch(self.kernels["sdmacoll_clear_words"], 1, 1, stream, arguments)
        else:  # HIP does this on the CPU, after waiting for the stream, where no kernel is ours
            self.runtime.memset_async(mark.for_kernels, 0, _MARK_BYTES, stream)
        with self._reclaiming:
            self._in_use[stream].append((mark, objects))
        self.reclaim()
        return mark

    def stock_marks(self) -> None:
        """Call it at set-up, since CUDA may hold copies up behind a kernel while it pins memory."""
        if not self._spare_marks:
            page = self.take_pinned(_MARK_PAGE)
            words = np.asarray(page.block).view(np.uint64).reshape(-1, 1)
            addresses = itertools.count(page.for_kernels, _MARK_BYTES)
            self._spare_marks += zip(words, addresses, strict=False)

    def _new_mark(self) -> Mark:
        while True:
            with suppress(IndexError):
                return Mark(*self._spare_marks.pop(), self._spare_marks)
            self.stock_marks()

    def when(self, condition: Callable[[], bool], action: Callable[[], None]) -> None:
        """Run `action` some time after `condition` has come true."""
        self._waiting.append((condition, action))

    def reclaim(self) -> None:
        if not self._reclaiming.acquire(blocking=False):
            return
        dropped = []  # after the lock, as dropping an array may run any code
        try:
            for stream, held in list(self._in_use.items()):
                while held and held[0][0].is_passed():
                    dropped.append(held.popleft())
                if not held:
                    del self._in_use[stream]
            for entry in [entry for entry in self._waiting if entry[0]()]:
                self._waiting.remove(entry)
                entry[1]()
        finally:
            self._reclaiming.release()


_lock = threading.Lock()
_gpu: Gpu | None = None
_owner = 0


def this_gpu(ordinal: int | None = None, what: str = "") -> Gpu:
    """The GPU that was current at the first call. `what` is on GPU `ordinal`, and must be on it."""
    global _gpu, _owner
    if _gpu is not None and _owner == os.getpid() and ordinal in (None, _gpu.ordinal):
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
            _gpu, _owner = Gpu(runtime, ours), os.getpid()
        return _gpu
