from collections.abc import Iterator

from ..contract import Transport
from .networks import Network

class NetTransport(Transport):
    on_node: Transport
    network: Network
    kept: list[object]
    def __init__(
        self,
        network: Network,
        on_node: Transport,
        peers: list[int],
        is_off_node: list[bool],
        ids: Iterator[int],
        reason: str,
    ) -> None: ...
    def renumber(self, ids: Iterator[int]) -> None: ...
    def expose_window(self) -> tuple[int, bytes]: ...
    def learn_window(self, peer: int, address: int, key: bytes) -> None: ...

def release_memory() -> int: ...
