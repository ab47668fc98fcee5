from collections.abc import Callable

from .._memory.processes import Machine
from .._memory.segment import Segment
from .._transport.contract import Transport

finalize_hooks: list[Callable[[], None]]

def part_bytes(size: int, signals: int, payload_bytes: int) -> int: ...

class Team:
    def __init__(
        self,
        noun: str,
        machine: Machine,
        transport: Transport,
        segment: Segment,
        signals: int,
        rings_receiver: bool = False,
    ) -> None: ...
    @property
    def transport(self) -> Transport: ...
    @property
    def segment(self) -> Segment: ...
    def close(self, reason: str, orderly: bool = True) -> None: ...

def watch_finalize() -> None: ...
