from collections.abc import Callable, Sequence

from mpi4py import MPI

class Unpacking:
    request: MPI.Grequest
    def __init__(self, started: MPI.Request, copies: Sequence[Callable[[], None]]) -> None: ...
    def advance(self) -> bool: ...

def can_unpack_in_time() -> bool: ...
