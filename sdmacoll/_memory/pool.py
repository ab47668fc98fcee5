"""Allocates blocks of this process's heap, and keeps some freed ones warm."""

import mmap
import os
import threading
from collections import defaultdict, deque

from .._base import settings
from .arenas import FIRST_ARENA, own_heap
from .memfile import require_memory

_CLASS_BITS = 3  # 8 sizes to each doubling, so a block wastes an eighth at most


class Block:
    """Owns memory for the NumPy arrays that are based on it."""

    def __init__(self, pool: "Pool", offset: int, size: int, is_zero: bool) -> None:
        self._pool = pool
        self.offset, self.size = offset, size
        self.is_zero = is_zero
        self.address = address = pool.arenas.address_of(offset)
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
        }

    def __del__(self) -> None:
        self._pool.free(self.offset, self.size)


class Pool:
    """Freed blocks are reused by size class and never merged: address space costs nothing, and
    the pages of all but the most recently freed go back to the system."""

    def __init__(self) -> None:
        self.arenas = own_heap()
        self._limit = settings.POOL.get()
        self._inherited = False
        self._lock = threading.Lock()
        self._freed: deque[tuple[int, int]] = deque()  # not yet sorted into warm and cold
        self._tops: dict[int, int] = {}  # arena: its first unused offset
        self._cold: defaultdict[int, list[int]] = defaultdict(list)  # size: offsets without pages
        self._warm: defaultdict[int, dict[int, None]] = defaultdict(dict)  # size: ordered offsets
        self._warm_by_age: dict[int, int] = {}  # offset: size, oldest first
        self._warm_bytes = 0

    def allocate(self, nbytes: int) -> Block:
        size = _size_class(nbytes)
        with self._lock:
            self._sort_freed()
            if self._warm[size]:
                offset = next(reversed(self._warm[size]))
                self._take_warm(offset)
                return Block(self, offset, size, is_zero=False)
            try:
                offset = self._take_cold(size)
            except MemoryError:
                self._trim(0)
                require_memory(nbytes)  # so that the message has the caller's figure
                offset = self._take_cold(size)
            return Block(self, offset, size, is_zero=True)

    def free(self, offset: int, size: int) -> None:
        # The garbage collector may call this anywhere, also inside allocate, so it never blocks.
        if self._inherited:
            return
        self._freed.append((offset, size))
        if self._lock.acquire(blocking=False):
            try:
                self._sort_freed()
            finally:
                self._lock.release()

    def disown(self) -> None:
        """In a forked child: the blocks are still the parent's."""
        self._inherited = True

    def _sort_freed(self) -> None:
        while self._freed:
            offset, size = self._freed.popleft()
            if size > self._limit:
                self._cool(offset, size)
                continue
            self._warm[size][offset] = None
            self._warm_by_age[offset] = size
            self._warm_bytes += size
            self._trim(self._limit)

    def _trim(self, limit: int) -> None:
        while self._warm_bytes > limit:
            offset = next(iter(self._warm_by_age))
            self._cool(offset, self._take_warm(offset))

    def _take_warm(self, offset: int) -> int:
        size = self._warm_by_age.pop(offset)
        del self._warm[size][offset]
        self._warm_bytes -= size
        return size

    def _cool(self, offset: int, size: int) -> None:
        if self.arenas.discard(offset, size):
            self._cold[size].append(offset)

    def _take_cold(self, size: int) -> int:
        cold = self._cold[size]
        if not cold:
            require_memory(size)
            cold.append(self._carve(size))
        self.arenas.address_of(cold[-1])
        self.arenas.file.reserve(cold[-1], size)
        return cold.pop()

    def _carve(self, size: int) -> int:
        arena = FIRST_ARENA
        while (offset := self._tops.get(arena, 1 << arena)) + size > 2 << arena:
            arena += 1
        self._tops[arena] = offset + size
        return offset


def _size_class(nbytes: int) -> int:
    step = max(mmap.PAGESIZE, 1 << max(nbytes.bit_length() - 1 - _CLASS_BITS, 0))
    return max(-(-nbytes // step), 1) * step


_pool: Pool | None = None
_creating = threading.Lock()


def allocate(nbytes: int) -> Block:
    global _pool
    with _creating:
        pool = _pool = _pool or Pool()
    return pool.allocate(nbytes)


def _forget_parent() -> None:
    global _pool, _creating
    if _pool:
        _pool.disown()
    _pool, _creating = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_parent)
