from collections.abc import Callable

from .._base.errors import Error
from .._memory.processes import Machine, Process
from .._memory.segment import Segment
from .._transport.contract import Transport

finalize_hooks: list[Callable[[], None]]
exit_hooks: list[Callable[[str], None]]

def part_bytes(size: int, signals: int, payload_bytes: int, notice_bytes: int = 0) -> int: ...

class Team:
    connection: object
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
    @property
    def processes(self) -> list[Process]: ...
    def close(self, reason: str, orderly: bool = True) -> None: ...
    def give_up(self, error: BaseException) -> None: ...
    def remark(self, text: str) -> None: ...
    def remark_of(self, peer: int) -> str: ...
    def failure_of(self, peer: int, doing: str) -> Error | None: ...

def ending_of(process: Process, rank: int, doing: str) -> Error | None: ...
def watch_finalize() -> None: ...
