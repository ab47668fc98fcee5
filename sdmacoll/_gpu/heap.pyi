from collections.abc import Callable
from typing import Any

from .device import Device

def next_arena_bytes(total: int) -> int: ...

class Block:
    address: int
    nbytes: int
    stream: Any

class Heap:
    total: int
    taken: int
    export_code: int
    def __init__(
        self, device: Device, after: Callable[[int, Block], object], reclaim: Callable[[], None]
    ) -> None: ...
    def allocate(self, nbytes: int, stream: Any = None) -> Block: ...
