"""A base for the exceptions of layers that also serve processes without MPI."""

import functools
import sys
from typing import Any


class Failure(RuntimeError):
    """In a process that has loaded MPI, every instance is also a `sdmacoll.Error`.

    It cannot simply derive from that class, whose base is in the module that starts MPI.
    """

    def __new__(cls, message: str) -> Any:
        if "mpi4py.MPI" not in sys.modules:
            return super().__new__(cls, message)
        from .errors import Error

        kind: Any = cls
        return Error.__new__(kind if issubclass(cls, Error) else _joined(kind, Error), message)


@functools.cache
def _joined(kind: type, error: type) -> Any:
    members = {"__module__": kind.__module__, "__reduce__": lambda self: (kind, (str(self),))}
    return type(kind.__name__, (kind, error), members)
