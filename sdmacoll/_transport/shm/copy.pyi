from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

STREAM_TO_PEERS: int
STREAM_TO_SELF: int

def kernels() -> list[str]: ...
def select_kernel(name: str) -> None: ...

class LocalCopy:
    def __init__(
        self, targets: Iterable[NDArray[np.uint8]], source: NDArray[np.uint8], streamed: int
    ) -> None: ...
    def run(self) -> None: ...
