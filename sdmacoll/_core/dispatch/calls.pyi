from collections.abc import Callable
from typing import Any

from ..call.operation import Operation
from ..collective.fifo import CollectiveQueue
from ..gpu.collective import GpuCollectives

class Calls:
    by_mpi: int
    by_gpu: int
    sequence: int
    is_logged: bool
    gpu: GpuCollectives | None
    def __init__(
        self,
        rank: int,
        size: int,
        timeout: float | None,
        executor: CollectiveQueue | None = None,
        may_overlap: bool = False,
        serves_gpus: bool = False,
    ) -> None: ...
    def finish_on_gpu(self) -> None: ...
    def set_timeout(self, seconds: float) -> None: ...
    def routes(self) -> dict[str, int]: ...
    def whereabouts(self, peer: int) -> str: ...
    def explain_pending(self) -> str: ...
    def note_refusal(self, error: BaseException) -> None: ...
    def share(self, label: str, sendbuf: object, recvbuf: object) -> None: ...
    def meet(self, operation: Operation, call: Callable[[], Any] | None = None) -> Any: ...
