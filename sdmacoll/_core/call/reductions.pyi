from typing import Any

import numpy as np
from mpi4py import MPI

from ..._base.average import Average

OP_NAMES: tuple[str, ...]
TYPE_NAMES: tuple[str, ...]

def op_name(op: int) -> str: ...
def type_name(type: int) -> str: ...
def reduction_of(
    op: MPI.Op | Average, element: np.dtype[Any] | MPI.Datatype | str
) -> tuple[int, int] | None: ...
