from typing import Any

import numpy as np
from numpy.typing import NDArray

OPAQUE_TYPES: dict[int, str]
BFLOAT16: np.dtype[np.void]

def view_capsule(capsule: object) -> NDArray[Any]: ...
def export(tensor: Any, **options: Any) -> object: ...
