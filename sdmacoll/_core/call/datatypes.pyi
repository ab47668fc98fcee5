from typing import Any

from mpi4py import MPI
from numpy.typing import NDArray

PREDEFINED: frozenset[int]

class Element:
    datatype: MPI.Datatype
    size: int
    extent: int
    is_dense: bool

def element_of(datatype: MPI.Datatype | str) -> Element: ...
def basic_type(datatype: MPI.Datatype) -> MPI.Datatype | None: ...
def check_bounds(
    array: NDArray[Any], role: str, element: Element, offset: int, count: int
) -> int: ...
def is_pointer(memory: Any) -> bool: ...
