from collections.abc import Iterable

def read_config(overrides: dict[str, str]) -> dict[str, str]:
    """The options that a context with these overrides would have, without the UCX_ prefix."""

class Context:
    config: dict[str, str]
    def __init__(self, features: Iterable[str], overrides: dict[str, str]) -> None:
        """`features` are keys of `abi.FEATURES`."""
    def info(self) -> str:
        """UCX's own description of the context."""
    def transports(self) -> list[str]:
        """Such as "tcp/eth0" and "posix/memory"."""
    def memory_types(self) -> list[str]: ...
    def close(self) -> None:
        """Close its workers and memory too. Garbage collection closes nothing."""

class Memory:
    address: int
    nbytes: int
    def __init__(self, context: Context, nbytes: int, address: int = 0) -> None:
        """Register memory that the caller keeps alive. Without `address`, UCX allocates it."""
    def pack(self) -> bytes: ...
    def close(self) -> None: ...
