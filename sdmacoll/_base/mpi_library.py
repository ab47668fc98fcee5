"""Finds symbols in the MPI library that mpi4py has loaded, so that nothing of ours links one."""

import ctypes

from mpi4py import MPI

_LIBRARY = ctypes.CDLL(MPI.__file__)


def address_in_mpi(name: str) -> int:
    """0 if this MPI has no such symbol."""
    return ctypes.cast(getattr(_LIBRARY, name, 0), ctypes.c_void_p).value or 0
