from collections.abc import Iterator

from ..._ucx.context import Context
from ..contract import Transport

class Network:
    name: int
    context: Context
    addresses: tuple[bytes, bytes]
    def __init__(self, context: Context) -> None: ...
    def meet(self, name: int, watched_address: bytes, rma_address: bytes) -> int: ...
    def connections(self) -> int: ...

class UcxTransport(Transport):
    near: Transport
    kept: list[object]
    def __init__(
        self,
        network: Network,
        near: Transport,
        peers: list[int],
        is_far: list[bool],
        ids: Iterator[int],
    ) -> None: ...
    def renumber(self, ids: Iterator[int]) -> None: ...
    def expose_window(self) -> tuple[int, bytes]: ...
    def learn_window(self, peer: int, address: int, key: bytes) -> None: ...

def release_memory() -> int: ...
