"""A peer's part of a window, with calls that block."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..._ucx.remote_operations import AtomicMethods, Extent, Word

if TYPE_CHECKING:
    from .window import Window


class RemoteMemory(AtomicMethods[None, int]):
    """Offsets count elements of `dtype`. An operation has taken effect when it returns."""

    def __init__(self, window: "Window", peer: int, length: int, dtype: np.dtype[Any]) -> None:
        self._window, self._peer = window, peer
        self._extent = Extent(0, length * dtype.itemsize, dtype)  # windows start on a whole word

    def put(self, buffer: Any, offset: int = 0) -> None:
        self._window.put(buffer, self._peer, offset)
        self._window.quiet()

    def get(self, buffer: Any, offset: int = 0) -> None:
        self._window.get(buffer, self._peer, offset)
        self._window.quiet()

    write = put
    read = get

    def _atomic(self, method: str, offset: int, value: int, expected: int, word: Word) -> Any:
        atomic = self._extent.atomic(method, offset, value, expected, word)
        return atomic.result(self._window._atomic(self._peer, atomic))
