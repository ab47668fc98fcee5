from .context import Context

class Worker:
    def __init__(self, context: Context) -> None: ...
    def fileno(self) -> int:
        """The wake-up descriptor. The context needs the "wakeup" feature."""
    def pointer(self) -> int:
        """The ucp_worker_h, or 0 once it is closed."""
    def info(self) -> str:
        """UCX's own description of the worker."""
    def address(self) -> bytes: ...
    def connect(self, address: bytes, detects_failure: bool) -> Endpoint:
        """Connect to a worker. UCX offers atomics only where `detects_failure` is false."""
    def dial(self, ip: str, port: int) -> Endpoint:
        """Connect to a listener."""
    def close(self) -> None:
        """Close its listeners, endpoints and keys too. No other thread may be using it."""

class Endpoint:
    status: int
    def pointer(self) -> int:
        """The ucp_ep_h, or 0 once it is closed."""

class Listener:
    port: int
    def __init__(self, worker: Worker, ip: str, port: int) -> None: ...
    def accept(self) -> Endpoint | None: ...
    def close(self) -> None: ...

class RemoteKey:
    def __init__(self, endpoint: Endpoint, packed: bytes) -> None: ...
    def close(self) -> None: ...
