from enum import IntEnum
from typing import Any

HEADER_SLOTS: int

class Operation(IntEnum):
    BARRIER = 0
    BCAST = 1
    ALLGATHER = 2
    ALLGATHERV = 3
    NEW_WINDOW = 4
    NEW_COMMUNICATOR = 5
    DEVICE_CALL = 6

class Offer(IntEnum):
    INLINE = 1
    SEND_MAPPED = 2
    RECV_MAPPED = 4

class Residence(IntEnum):
    ON_HOST = ...
    ON_GPU = ...
    ON_GPU_NONBLOCKING = ...

class Route(IntEnum):
    EAGER = 0
    PUSH = 1
    PULL = 2
    SPLIT = 3
    STAGED = 4

class Preview:
    def __init__(
        self,
        can: dict[str, int],
        operation: Operation,
        rank: int,
        root: int,
        counts: list[int],
        offsets: list[int],
        packed: bool,
        in_place: bool,
    ) -> None: ...
    def staging_bytes(self) -> int: ...
    def offer(self, send_mapped: bool, recv_mapped: bool) -> int: ...
    def opening(self, offer: int, unchecked: int) -> tuple[dict[str, Any], int]: ...
    def body(self, common: int) -> tuple[dict[str, Any], Route]: ...
