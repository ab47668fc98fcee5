from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

def kernels() -> list[str]: ...
def select_kernel(name: str) -> None: ...
def reduce_arrays(
    reduction: tuple[int, int],
    sources: Iterable[NDArray[Any]],
    targets: Iterable[NDArray[Any]],
    *,
    ranks: int = 0,
    from_partials: bool = False,
    to_partials: bool = False,
    streamed: int = 0,
) -> None: ...
