from collections.abc import Callable

from .._memory.processes import Machine
from .._memory.segment import Segment
from .._transport.contract import Transport

finalize_hooks: list[Callable[[], None]]

def part_bytes(size: int, signals: int, payload_bytes: int, notice_bytes: int = 0) -> int: ...

class Team:
    def __init__(
        self,
        noun: str,
        machine: Machine,
        transport: Transport,
        segment: Segment,
        signals: int,
        rings_receiver: bool = False,
        notice_bytes: int = 0,
        box_payload: int = 0,
        exposed: int = 0,
    ) -> None: ...
    @property
    def transport(self) -> Transport: ...
    @property
    def segment(self) -> Segment: ...
    def close(self, reason: str, orderly: bool = True) -> None: ...

def watch_finalize() -> None: ...
