import weakref
from collections import defaultdict

from . import runtime
from .device import Device
from .stream import get_current_stream

_ALIGNMENT = 512
_BLOCK_BYTES = 2 << 20


class BaseMemory:
    def __init__(self, ptr, size, device_id):
        self.ptr, self.size = ptr, size
        self.device_id = runtime.getDevice() if device_id < 0 else device_id

    @property
    def device(self):
        return Device(self.device_id)


class Memory(BaseMemory):
    def __init__(self, size):
        super().__init__(runtime._get("hipMalloc", size), size, -1)
        runtime._release_with(self, "hipFree", self.ptr)


class UnownedMemory(BaseMemory):
    def __init__(self, ptr, size, owner, device_id=-1):
        super().__init__(ptr, size, device_id)
        self._owner = owner


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def __int__(self):
        return self.ptr

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    @property
    def device(self):
        return Device(self.device_id)


class MemoryPool:
    """As in CuPy, a freed piece is reused at once, but only on the stream that allocated it."""

    def __init__(self):
        self._free = defaultdict(list)  # (block, offset) by device, stream and size

    def malloc(self, size):
        if size == 0:
            return MemoryPointer(BaseMemory(0, 0, -1), 0)
        size = max(_ALIGNMENT, 1 << (size - 1).bit_length())
        pieces = self._free[runtime.getDevice(), get_current_stream().ptr, size]
        if not pieces:
            # No piece starts its block, so that a forgotten IPC offset always shows.
            count = min(64, max(1, _BLOCK_BYTES // size))
            block = Memory(_ALIGNMENT + count * size)
            pieces += [(block, _ALIGNMENT + size * index) for index in reversed(range(count))]
        block, offset = pieces.pop()
        piece = BaseMemory(block.ptr + offset, size, block.device_id)
        weakref.finalize(piece, pieces.append, (block, offset)).atexit = False
        return MemoryPointer(piece, 0)

    def free_all_blocks(self, stream=None):
        for (_, ptr, _), pieces in list(self._free.items()):
            if stream is None or stream.ptr == ptr:
                pieces.clear()


_default_pool = MemoryPool()


def alloc(size):
    return _default_pool.malloc(size)
