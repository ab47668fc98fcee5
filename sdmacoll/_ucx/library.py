"""Finds the one UCX of this process: the copy that MPI has loaded or will load, else the site's."""

import ctypes
import functools
import importlib.util
import os
import site
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_SONAME = "libucp.so.0"
_MPI_NAMES = ("libmpi.so", "libmpi.so.12", "libmpi.so.40")


class NoUcxError(OSError):
    """This process has no usable UCX."""


@functools.cache
def load() -> ctypes.CDLL:
    if library := _loaded():
        return library
    # Opening MPI's library does not start MPI, and brings in the UCX that it was built with.
    if "mpi4py.MPI" not in sys.modules and _first(_mpi_libraries()) and (library := _loaded()):
        return library
    if library := _first(_site_libraries()):
        return library
    raise NoUcxError(
        f"UCX was not found: there is no loadable {_SONAME}. Put the folder that holds it on "
        f"LD_LIBRARY_PATH, or run `{sys.executable} -m pip install mpich`, which brings one."
    )


@functools.cache
def was_in_use() -> bool:
    """Before our first context, which asks. MPIs load UCX without using it, but only a UCX that is
    in use has this thread."""
    names = []
    for path in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # the thread has ended
            names.append(path.read_text())
    return "async\n" in names


def _loaded() -> ctypes.CDLL | None:
    with suppress(OSError):
        return ctypes.CDLL(_SONAME, os.RTLD_NOLOAD)
    return None


def _first(names: Iterator[str]) -> ctypes.CDLL | None:
    for name in names:
        with suppress(OSError):
            return ctypes.CDLL(name, os.RTLD_LAZY)
    return None


def _mpi_libraries() -> Iterator[str]:
    """In the order in which mpi4py looks."""
    places = [os.path.join(sys.prefix, "lib"), os.path.join(site.getuserbase(), "lib"), ""]
    if chosen := os.environ.get("MPI4PY_LIBMPI"):
        places = chosen.split(os.pathsep)
    for place in places:
        if place and not os.path.isdir(place):
            yield place
        else:
            yield from (os.path.join(place, name) for name in _MPI_NAMES)


def _site_libraries() -> Iterator[str]:
    yield _SONAME
    prefixes = [sys.prefix, os.environ.get("ROCM_PATH") or "/opt/rocm", "/opt/ucx"]
    if wheel := importlib.util.find_spec("libucx"):
        prefixes += wheel.submodule_search_locations or []
    yield from (str(Path(prefix, "lib", _SONAME)) for prefix in prefixes)
