"""Makes MPI.COMM_WORLD a Comm. It imports no MPI, so that the program's mpi4py.rc still counts."""

import copyreg
import functools
import importlib.abc
import sys
import time
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MODULE = "mpi4py.MPI"


def install() -> None:
    """From now on MPI.COMM_WORLD is a Comm, and so is whatever derives from it.

    Every rank must call this. It is collective if MPI is running, and otherwise leaves that to
    MPI's start.
    """
    install_then(lambda world: world._connected())


def install_then(on_start: Callable[[Any], object], roll_call: float | None = None) -> None:
    """`on_start` gets the wrapper. All ranks must then come within `roll_call` seconds."""
    wrap = functools.partial(_wrap_world, on_start, roll_call)
    if _MODULE in sys.modules:
        wrap(sys.modules[_MODULE])
    elif not any(isinstance(finder, _AfterImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, _AfterImport(wrap))


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, action: Callable[[ModuleType], None]) -> None:
        self._action = action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                sys.modules["mpi4py"].MPI = module  # type: ignore[attr-defined]  # as we import it
                self._action(module)

            spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


def _wrap_world(on_start: Callable[[Any], object], roll_call: float | None, mpi: Any) -> None:
    raw = mpi.COMM_WORLD
    if type(raw) is not mpi.Intracomm:
        return
    is_running = mpi.Is_initialized()
    if is_running and roll_call:
        _call_roll(raw, roll_call)
    from .._base.installation import check_installation

    check_installation()
    from .comm import wrap_world

    mpi.COMM_WORLD = world = wrap_world(raw)
    # mpi4py pickles its own object by that name, which now leads to another.
    copyreg.pickle(mpi.Intracomm, lambda it: (raw_world, ()) if it is raw else it.__reduce__())

    def starting(start: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(start)
        def started(*args: Any, **kwargs: Any) -> Any:
            result = start(*args, **kwargs)
            if roll_call:
                _call_roll(raw, roll_call)
            on_start(world)
            return result

        return started

    if is_running:
        on_start(world)
    else:  # if a C library starts MPI, the first collective does the set-up
        mpi.Init, mpi.Init_thread = starting(mpi.Init), starting(mpi.Init_thread)


def raw_world() -> Any:
    from mpi4py import MPI

    return MPI.Intracomm(MPI.COMM_WORLD)


def _call_roll(world: Any, seconds: float) -> None:
    """Ranks leave MPI's start together, so one that does not follow is not coming."""
    request, start = world.Ibarrier(), time.monotonic()
    while not request.Test():
        waited = time.monotonic() - start
        time.sleep(min(waited / 8, 0.01))
        if waited > seconds:
            sys.stderr.write(
                f"sdmacoll: rank {world.rank} has waited {seconds:g} s for the other ranks to "
                "start it. All must be started through the launcher: write `python -m sdmacoll` "
                "in each part of the mpirun command. If they are only slow, raise --timeout.\n"
            )
            from .._base.abort import abort

            abort(1)
