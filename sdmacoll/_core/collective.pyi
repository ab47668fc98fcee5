from .._base.bootstrap import Bootstrap
from .._memory.processes import Process
from .._transport.contract import Transport
from .team import Team

class CollectiveExecutor:
    def __init__(
        self,
        boot: Bootstrap,
        processes: list[Process],
        transport: Transport,
        timeout: float | None,
        crowded: bool,
    ) -> None: ...
    @property
    def team(self) -> Team: ...
