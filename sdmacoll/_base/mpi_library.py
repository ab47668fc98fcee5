"""Finds symbols in the MPI library that mpi4py has loaded, so that nothing of ours links one."""

import ctypes
import os

from mpi4py import MPI

_LIBRARY = ctypes.CDLL(MPI.__file__)


def address_in_mpi(name: str) -> int:
    """0 if this MPI has no such symbol."""
    return ctypes.cast(getattr(_LIBRARY, name, 0), ctypes.c_void_p).value or 0


def mpich_throttle() -> int:
    """The MPI_T handle of the variable that makes an idle MPICH yield, or 0 unless it is on."""
    name = "CH4_PROGRESS_THROTTLE"
    # MPI_T can be slow to start, and only the environment turns this on.
    if not any(key.endswith(name) for key in os.environ):
        return 0
    index, unused, is_on, handle = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    if (  # as in an MPI that has no such variable
        _LIBRARY.MPI_T_init_thread(MPI.THREAD_MULTIPLE, ctypes.byref(unused))
        or _LIBRARY.MPI_T_cvar_get_index(f"MPIR_CVAR_{name}".encode(), ctypes.byref(index))
        or _LIBRARY.MPI_T_cvar_handle_alloc(index, None, ctypes.byref(handle), ctypes.byref(unused))
        or _LIBRARY.MPI_T_cvar_read(handle, ctypes.byref(is_on))
    ):
        return 0
    return (handle.value or 0) if is_on else 0
