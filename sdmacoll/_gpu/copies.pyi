from collections.abc import Sequence

from .context import Gpu

class GpuCopy:
    def __init__(
        self,
        gpu: Gpu,
        packed: int,
        scattered: int,
        axes: Sequence[tuple[int, int]],
        packs: bool,
        owners: object,
        by_kernel: bool = False,
    ) -> None: ...
    def enqueue(self, stream: int) -> None: ...
    def __call__(self) -> None: ...
