from .._base.bootstrap import Bootstrap
from .._memory.processes import Process
from .._memory.segment import Segment
from .._transport.contract import Transport

class Team:
    def __init__(
        self,
        noun: str,
        boot: Bootstrap,
        processes: list[Process],
        transport: Transport,
        signals: int,
        payload_bytes: list[int],
        timeout: float | None,
        crowded: bool,
        user_visible: bool = False,
    ) -> None: ...
    @property
    def transport(self) -> Transport: ...
    @property
    def segment(self) -> Segment: ...
    def close(self, reason: str) -> None: ...

def watch_finalize() -> None: ...
