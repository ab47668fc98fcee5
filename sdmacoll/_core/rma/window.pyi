from types import TracebackType
from typing import Any

from numpy.typing import NDArray

from ..._ucx.remote_operations import Atomic
from ..gpu.window import GpuWindow
from .executor import WindowExecutor
from .remote import RemoteMemory

class Tally:
    is_logged: bool
    @property
    def count(self) -> int: ...
    @property
    def on_gpu(self) -> int: ...

class Window:
    def __init__(
        self,
        local: Any,
        rank: int,
        lengths: list[int],
        signals: int,
        timeout: float | None,
        tally: Tally,
        executor: WindowExecutor,
        gpu: GpuWindow | None = None,
    ) -> None: ...
    def __enter__(self) -> Window: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None: ...
    @property
    def local(self) -> Any: ...
    def put(self, src: Any, peer: int, offset: int = 0, *, stream: Any = None) -> None: ...
    def put_signal(
        self, src: Any, peer: int, offset: int = 0, signal: int = 0, *, stream: Any = None
    ) -> None: ...
    def get(self, dst: Any, peer: int, offset: int = 0, *, stream: Any = None) -> None: ...
    def wait_signal(
        self,
        peer: int,
        count: int,
        signal: int = 0,
        timeout: float | None = None,
        *,
        stream: Any = None,
    ) -> None: ...
    def quiet(self, *, stream: Any = None) -> None: ...
    def remote(self, peer: int) -> RemoteMemory: ...
    def _atomic(self, peer: int, atomic: Atomic) -> int: ...
    def device_handle(self) -> NDArray[Any]: ...
    def close(self) -> None: ...
