from collections.abc import Sequence
from typing import Any

import numpy as np

from .gpu_order import Order

GPU_DEVICES: tuple[int, ...]

class GpuView(np.ndarray[Any, Any]): ...

def view_on_gpu(memory: Any, role: str, order: Order) -> GpuView: ...
def widened(view: GpuView, role: str, order: Order) -> GpuView: ...
def private_view(
    shape: Sequence[int], dtype: np.dtype[Any], order: Order | None = None
) -> GpuView: ...
