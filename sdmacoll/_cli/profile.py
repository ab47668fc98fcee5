"""Times a program's MPI calls, by wrapping the methods of Comm and of requests."""

import functools
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from mpi4py import MPI

from .._api.comm import Cartcomm, Comm, Distgraphcomm, Graphcomm
from .._base import lifecycle
from .._base.errors import Error
from .._core.dispatch.methods import Collectives
from .._core.dispatch.passthrough.requests import MpiRequest
from .._core.runtime.requests import Request
from .profile_report import Totals, write_report
from .profile_waits import Entries, Waits

_LOCAL = ("Get_", "Set_", "Is_", "Delete_", "Call_", "py2f", "toint", "stats", "Abort", "_")
_PAYLOADS = ("buf", "sendbuf", "obj", "sendobj", "recvbuf")
_TESTS = ("Wait", "Test", "wait", "test")
_LIST_TESTS = [f"{name}{which}" for name in _TESTS for which in ("all", "any", "some")]
_Plain = MPI.Request


class Profile:
    def __init__(self, world: Comm, path: str, failures: list[BaseException]) -> None:
        self._failures = failures
        self._world, self._path, self._began = world, path, monotonic()
        self.totals: dict[tuple[str, str], Totals] = {}
        self.waits = Waits(world.rank)
        self.is_on = True

    def add(self, name: str, path: str, nbytes: int, seconds: float) -> None:
        totals = self.totals.get((name, path)) or self.totals.setdefault((name, path), Totals())
        totals.calls += 1
        totals.bytes += nbytes
        totals.seconds += seconds

    def finish(self) -> None:
        """Collective. After an error, the job is about to be aborted instead."""
        if not self.is_on or self._failures:
            return
        self.is_on, seconds = False, monotonic() - self._began
        try:
            self._world.Barrier()
            ours = seconds, self.totals, self.waits.summary(monotonic())
            if reports := self._world.gather(ours):
                write_report(reports, self._path)
        except Error as error:
            sys.stderr.write(f"sdmacoll: there is no profile, because {error}\n")


class _AnyRequest(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return issubclass(type(instance), cls)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, _Plain) if cls is _TimedRequest else super().__subclasscheck__(kind)


class _TimedRequest(_Plain, metaclass=_AnyRequest):
    """MPI.Request itself takes no new methods."""


def start_profile(world: Comm, path: str, failures: list[BaseException]) -> None:
    """`failures` will have the error with which the program ends, if it does."""
    profile = Profile(world, path, failures)
    for kind in (Comm, Cartcomm, Graphcomm, Distgraphcomm):
        for name in dir(kind):
            method = getattr(kind, name)
            owner = next((base for base in kind.__mro__ if name in vars(base)), None)
            is_new = kind is Comm or owner not in Comm.__mro__
            is_bound = getattr(method, "__self__", None) is not None
            if callable(method) and is_new and not is_bound and not name.startswith(_LOCAL):
                setattr(kind, name, _timed(profile, name, method))
    for request_kind in (_TimedRequest, MpiRequest, Request):
        for name in _TESTS:
            setattr(request_kind, name, _timed_test(profile, name, getattr(request_kind, name)))
    for name in _LIST_TESTS:
        test = _timed_test(profile, name, getattr(_Plain, name))
        setattr(_TimedRequest, name, staticmethod(test))
    MPI.Request = _TimedRequest  # type: ignore[misc]
    lifecycle.at_exit(profile.finish)
    lifecycle.at_finalize(profile.finish, first=True)


def _is_ours(caller: Any) -> bool:
    return bool(caller and caller.f_globals.get("__name__", "").startswith("sdmacoll._"))


def _timed(profile: Profile, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    is_collective = name in vars(Collectives)
    is_constructor = name in vars(Comm) or name in vars(Cartcomm)
    waits = is_collective and not name.startswith("I")

    def record(comm: Comm, caller: Any, before: tuple[int, ...], began: float, nbytes: Any) -> None:
        ended, path = monotonic(), "mpi"
        by_mpi, by_gpu, sequence = _counts(comm)
        if comm._connection and (is_collective or is_constructor):
            path = comm._connection.path if by_mpi == before[0] else "mpi"
            path = "sdma" if by_gpu != before[1] and path == "shm" else path
        profile.add(name, path, nbytes(), ended - began)
        if waits and sequence != before[2]:  # as on all ranks, even those on which it has raised
            entries = vars(comm).get("_entries") or vars(comm).setdefault(
                "_entries", Entries(comm, profile.waits)
            )
            where = (caller.f_code.co_filename, caller.f_lineno) if caller else ("at exit", 0)
            with suppress(Error):  # the program's next call says that
                entries.add(comm, began, ended, (name, path, *where))

    @functools.wraps(method)
    def timed(comm: Comm, /, *args: Any, **kwargs: Any) -> Any:
        caller, result = sys._getframe().f_back, None
        if not profile.is_on or _is_ours(caller):
            return method(comm, *args, **kwargs)
        before, began = _counts(comm), monotonic()
        try:
            result = method(comm, *args, **kwargs)
        finally:
            record(comm, caller, before, began, lambda: _bytes_in(comm, name, args, kwargs, result))
        return _TimedRequest(result) if type(result) is _Plain else result

    return timed


def _timed_test(profile: Profile, name: str, test: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(test)
    def timed(*args: Any, **kwargs: Any) -> Any:
        began = monotonic()
        result = test(*args, **kwargs)
        if profile.is_on and not _is_ours(sys._getframe().f_back):
            profile.add(f"Request.{name}", "", 0, monotonic() - began)
        return result

    return timed


def _counts(comm: Comm) -> tuple[int, int, int]:
    calls = comm._calls
    return (calls.by_mpi, calls.by_gpu, calls.sequence) if calls else (0, 0, 0)


def _bytes_in(comm: Comm, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """Of the first buffer that the call has, or of the object that it sends or else receives."""
    given = [*args, *(kwargs[key] for key in _PAYLOADS if key in kwargs)]
    with suppress(Exception):  # it is no buffer that we know, or is an object that was not sent
        if name[0].isupper():
            for index, message in enumerate(given[:2]):
                has_blocks = re.search("lltoall$|_block$|" + ["catter$", "ather$"][index], name)
                if nbytes := _message_bytes(message, comm.size if has_blocks else 1):
                    return nbytes
        elif name in ("recv", "bcast", "scatter"):
            return _pickled_bytes(result)
        elif name.endswith(("send", "sendrecv", "gather", "alltoall", "reduce", "scan")):
            return _pickled_bytes(given[0])
    return 0


def _message_bytes(message: Any, blocks: int) -> int:
    if not isinstance(message, (list, tuple)):
        return getattr(message, "nbytes", 0) or (
            memoryview(message).nbytes if _is_buffer(message) else 0
        )
    memory, counts, datatypes = message[0], message[1], message[-1]
    if len(message) < 4 and isinstance(counts, tuple):
        counts = counts[0]
    if counts is None or isinstance(counts, (MPI.Datatype, str)):
        return _message_bytes(memory, 1)
    if isinstance(datatypes, (list, tuple)) and isinstance(datatypes[0], MPI.Datatype):
        counts = [1] * len(datatypes) if len(message) == 2 else counts
        return sum(int(count) * it.size for count, it in zip(counts, datatypes, strict=True))
    if isinstance(datatypes, str):
        datatypes = MPI.Datatype.fromcode(datatypes)
    size = datatypes.size if isinstance(datatypes, MPI.Datatype) else memory.itemsize
    return int(size * (sum(counts) if hasattr(counts, "__len__") else counts * blocks))


def _is_buffer(message: Any) -> bool:
    return isinstance(message, (bytes, bytearray)) or hasattr(message, "buffer_info")


def _pickled_bytes(obj: Any) -> int:
    buffers: list[pickle.PickleBuffer] = []
    data = pickle.dumps(obj, 5, buffer_callback=buffers.append)
    return len(data) + sum(memoryview(buffer).nbytes for buffer in buffers)
