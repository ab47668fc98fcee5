from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

STREAMING_BYTES: int

def kernels() -> list[str]: ...
def select_kernel(name: str) -> None: ...

class LocalCopy:
    def __init__(
        self, targets: Iterable[NDArray[np.uint8]], source: NDArray[np.uint8], streaming: bool
    ) -> None: ...
    def run(self) -> None: ...
