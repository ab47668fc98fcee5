from typing import Any

import numpy as np
from numpy.typing import NDArray

def array_at(address: int, count: int, dtype: np.dtype[Any], owner: object) -> NDArray[Any]: ...
