from collections.abc import Sequence
from typing import Any

from ..call.operation import Operation, Route

class Preview:
    def __init__(
        self,
        can: dict[str, int],
        operation: Operation,
        rank: int,
        root: int,
        *,
        total: int,
        largest: int,
        counts: Sequence[int],
        offsets: Sequence[int],
        send_counts: Sequence[int] = (),
        send_offsets: Sequence[int] = (),
        packed: bool = False,
        in_place: bool = False,
    ) -> None: ...
    def staging_bytes(self) -> int: ...
    def offer(self, send_mapped: bool, recv_mapped: bool) -> int: ...
    def handshake(self, offer: int, unchecked: int) -> tuple[dict[str, Any], int]: ...
    def tree_handshake(self, offer: int) -> dict[str, Any] | None: ...
    def is_packed(self, offer: int) -> bool: ...
    def tree_body(self, common: int) -> tuple[dict[str, Any], Route]: ...
    def extents(self, peer: Preview, offer: int) -> dict[str, int]: ...
    def body(self, seen: dict[int, int]) -> tuple[dict[str, Any], Route]: ...
