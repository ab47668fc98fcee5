"""Allocates uncached GPU memory that peers can map, from arenas that only grow."""

import bisect
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from .device import Device
from .errors import GpuError

_ALIGNMENT = 512
_PAGE = 2 << 20
_SMALLEST_ARENA = 32 << 20
# Arenas double up to here, and later add a sixteenth each, so that their number never limits a GPU.
_LARGE_ARENA = 1 << 30


class Block:
    """Nothing on the GPU uses it once it is dropped, except work on `stream`, if it has one."""

    def __init__(self, heap: "Heap", address: int, nbytes: int, stream: Any) -> None:
        self._freed = heap.freed
        self.address, self.nbytes, self.stream = address, nbytes, stream

    def __del__(self) -> None:
        self._freed.append((self.address, self.nbytes, self.stream))


class Heap:
    """Use it with its device current. `after(stream, block)` holds a block until the work that is
    now on a stream has ended, and `reclaim()` drops those whose time has come."""

    def __init__(
        self, device: Device, after: Callable[[int, Block], object], reclaim: Callable[[], None]
    ) -> None:
        self._device, self._after, self._reclaim = device, after, reclaim
        self._lock = threading.RLock()
        self.freed: deque[tuple[int, int, Any]] = deque()  # the collector may add at any time
        self._gaps: list[tuple[int, int]] = []  # start and end, in order
        self._starts: set[int] = set()  # of arenas, across which gaps must not merge
        self._total = 0
        self.export_error: GpuError | None = None

    def allocate(self, nbytes: int, stream: Any = None) -> Block:
        """`stream` is the CuPy stream that will use the block first. As in CuPy's own pool, a block
        that was freed on it can be used again at once."""
        size = _round_up(max(nbytes, 1), _ALIGNMENT)
        with self._lock:
            self._reclaim()
            address = self._sort_freed(size, stream) or self._take(size)
            if not address:
                self._grow(size)
                address = self._take(size)
            return Block(self, address, size, stream)

    def _sort_freed(self, wanted: int, user: Any) -> int:
        found, later = 0, []
        while self.freed:
            address, size, stream = self.freed.pop()
            if stream is None:
                self._release(address, address + size)
            elif not found and size == wanted and user is not None and stream.ptr == user.ptr:
                found = address
            elif self._is_tied_to_a_capture(stream.ptr):
                later.append((address, size, stream))
            else:
                self._after(stream.ptr, Block(self, address, size, None))
        self.freed.extend(later)
        return found

    def _is_tied_to_a_capture(self, stream: int) -> bool:
        try:
            return self._device.runtime.stream_is_capturing(stream)
        except GpuError:  # the null stream, while a blocking one is being captured
            return True

    def _take(self, size: int) -> int:
        for index, (start, end) in enumerate(self._gaps):
            if end - start >= size:
                self._gaps[index : index + 1] = [(start + size, end)] * (end - start > size)
                return start
        return 0

    def _release(self, start: int, end: int) -> None:
        gaps = self._gaps
        first = last = bisect.bisect(gaps, (start, end))
        if first and gaps[first - 1][1] == start and start not in self._starts:
            first -= 1
            start = gaps[first][0]
        if last < len(gaps) and gaps[last][0] == end and end not in self._starts:
            end = gaps[last][1]
            last += 1
        gaps[first:last] = [(start, end)]

    def _grow(self, size: int) -> None:
        runtime, needed = self._device.runtime, _round_up(size, _PAGE)
        share = _round_up(self._total // 16, _PAGE)
        nbytes = max(needed, _SMALLEST_ARENA, min(self._total, _LARGE_ARENA), share)
        try:
            base = runtime.allocate(nbytes, uncached=True)
        except MemoryError:
            base, nbytes = runtime.allocate(needed, uncached=True), needed
        try:
            self._device.publish(base, nbytes, runtime.ipc_export(base)[0])
        except GpuError as error:  # it still serves for private copies
            self.export_error = error
        self._total += nbytes
        self._starts.add(base)
        self._release(base, base + nbytes)


def _round_up(nbytes: int, step: int) -> int:
    return -(-nbytes // step) * step
