"""The communicator."""

import ctypes
import functools
import operator
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, TypeVar, cast

from mpi4py import MPI
from numpy.typing import DTypeLike

from .._base import log
from .._base.blocking import is_in_use
from .._base.bootstrap import Bootstrap
from .._base.errors import Error, MpiValueError
from .._base.mpi_bootstrap import ranks_in
from .._core.call.operation import Operation
from .._core.dispatch.calls import Calls
from .._core.dispatch.methods import Collectives
from .._core.gpu.collective import GpuCollectives
from .._core.p2p.calls import PointToPoint
from .._core.rma.window import Tally, Window
from .arrays import ArraySpec, Shape
from .connection import Connection, Options
from .rendezvous import check_launcher, derive, derive_among, remember, rendezvous
from .windows import open_window

Method = TypeVar("Method", bound=Callable[..., Any])
CommT = TypeVar("CommT", bound="Comm")

_MPI4PY = "mpi4py.MPI"  # petsc4py takes a communicator only if its type claims to be from there

# The wrappers of predefined communicators, by handle and by a number that all their ranks have.
_live: "weakref.WeakValueDictionary[tuple[int, int], Comm]" = weakref.WeakValueDictionary()


def _deriving(
    make: Method, check: Callable[..., None] | None = None, may_stall: bool = True
) -> Method:
    """Wrap an mpi4py method that makes a communicator, so that it returns a Comm. Unless one rank's
    bad arguments `may_stall` the others in MPI, or a link can be lost, no thread watches it."""

    @functools.wraps(make)
    def method(self: "Comm", /, *args: Any, **kwargs: Any) -> Any:
        if check:
            try:
                check(*args, **kwargs)
            except Exception as error:
                self._note_refusal(error)
                raise
        connection = self._connected()
        is_twin = make in (MPI.Intracomm.Dup, MPI.Intracomm.Clone)
        if may_stall or len(connection.machines) > 1 or (not check and (args or kwargs)):
            connection.calls.meet(Operation.NEW_COMMUNICATOR)
            construct = functools.partial(make, self, *args, **kwargs)
            made = derive(self, self._options.timeout, connection.as_parent(self), construct)
        else:
            # On a raw handle, so that no Python runs between the ranks' agreeing and MPI's call.
            twin = type(self).__new__(type(self)) if is_twin else None
            construct = functools.partial(make, MPI.Intracomm(self), *args, **kwargs)
            made = connection.calls.meet(Operation.NEW_COMMUNICATOR, construct)
            made = made if twin is None else _with_handle(twin, made)
        try:
            made = _adopt(made, self._options)
            if not made:
                connection.derive([], None)
            else:
                members = list(range(self.size)) if is_twin else ranks_in(self, made)
                made._connection = connection.derive(members, made.p2p)
                made._calls = made._connection.calls
        except (KeyboardInterrupt, SystemExit) as error:
            connection.queues.collectives.team.give_up(error)
            raise
        return made

    return cast(Method, method)


def _derive_among(
    comm: MPI.Intracomm, group: MPI.Group, options: Options, make: Callable[[], MPI.Intracomm]
) -> MPI.Intracomm:
    made = _adopt(derive_among(comm, group, options.timeout, make), options)
    if made:
        made._connected()
    return cast(MPI.Intracomm, made)


def _as_int(value: Any) -> int:
    """As mpi4py converts an argument, which takes floats and NumPy's bools too."""
    return int(value) if hasattr(type(value), "__int__") else operator.index(value)


def _check_split(color: int = 0, key: int = 0) -> None:
    """What MPI refuses on one rank would leave the others inside its Split."""
    color, key = _as_int(color), _as_int(key)
    if not (0 <= color < 1 << 31 or color == MPI.UNDEFINED) or not -(1 << 31) <= key < 1 << 31:
        raise MpiValueError(
            MPI.ERR_ARG,
            f"Split got color {color} and key {key}, but both must fit a C int, and a color is 0 "
            "or more; to leave a rank out, use MPI.UNDEFINED",
        )


def _deriving_later(start: Method) -> Method:
    """Likewise for Idup, which must not block: set-up waits for the first blocking call."""

    @functools.wraps(start)
    def method(self: "Comm", /, *args: Any, **kwargs: Any) -> Any:
        made, request = start(self, *args, **kwargs)
        return _adopt(made, self._options), request

    return cast(Method, method)


def _adopt(made: MPI.Intracomm, options: Options) -> Any:
    if not made:
        return made
    comm = made if isinstance(made, Comm) else unconnected(_class_for(made, Intracomm), made)
    comm._options, comm._owns_handle = options, True
    return comm


def _class_for(comm: MPI.Intracomm | None, otherwise: type["Comm"]) -> type["Comm"]:
    return next((ours for mpi, ours in _TOPOLOGIES if isinstance(comm, mpi)), otherwise)


def unconnected(cls: type[CommT], comm: MPI.Intracomm | None) -> CommT:
    self = MPI.Intracomm.__new__(cls, comm)
    self._calls = self._early_calls = self._connection = None
    self.p2p, self._transfers = PointToPoint(), Tally()
    return self


def _with_handle(comm: CommT, raw: MPI.Intracomm) -> CommT:
    ctypes.memmove(MPI._addressof(comm), MPI._addressof(raw), MPI._sizeof(raw))
    return comm


def wrap_world(raw: MPI.Intracomm) -> "Comm":
    """MPI need not be running yet, as it must be for mpi4py to copy a handle."""
    world = _with_handle(unconnected(Intracomm, None), raw)
    world._options, world._is_world = Options.checked(None, "auto"), True
    return world


def _unpickle(raw: MPI.Intracomm, serial: int | None) -> MPI.Intracomm:
    """The same wrapper, or else the newest of that communicator, or else no wrapper."""
    wrappers = {number: comm for (handle, number), comm in _live.items() if handle == raw.handle}
    return wrappers.get(serial, [raw, *wrappers.values()][-1])  # type: ignore[arg-type]


class Comm(Collectives, MPI.Intracomm):
    """An `MPI.Intracomm` whose broadcast, gathers, scatters, all-to-alls, reductions and barrier
    are one-sided, as are their nonblocking forms and the messages of `p2p`.

    Making one is collective, and every rank must then make those calls through it. It shares the
    handle of `comm`. `timeout` bounds each wait for a peer, in seconds. `transport` is "auto",
    "shm", "sdma" or "ucx".
    """

    __module__ = _MPI4PY
    __slots__ = ("__dict__", "_calls", "p2p")

    p2p: PointToPoint
    _calls: Calls | None  # what the compiled methods read
    _early_calls: Calls | None
    _connection: Connection | None
    _options = Options(None, "auto")
    _owns_handle = False
    _is_world = False  # it stands in for MPI.COMM_WORLD
    _transfers: Tally

    def __new__(cls, comm: MPI.Intracomm | None = None, *args: Any, **kwargs: Any) -> "Comm":
        if MPI.Is_finalized() or not MPI.Is_initialized():
            raise Error("MPI is not running: make a Comm between MPI.Init() and MPI.Finalize()")
        if comm is not None and comm is not MPI.COMM_NULL and not isinstance(comm, MPI.Intracomm):
            raise TypeError(
                f"expected an MPI.Intracomm, such as MPI.COMM_WORLD, not {type(comm).__name__}"
            )
        self = unconnected(_class_for(comm, Comm) if cls is Comm else cls, comm)
        self._owns_handle = comm is None  # mpi4py's constructors then give it one
        return self

    def __init__(
        self,
        comm: MPI.Intracomm | None = None,
        *,
        timeout: float | None = None,
        transport: str = "auto",
    ) -> None:
        self._options = Options.checked(timeout, transport)
        if self:  # the ranks left out of a Split wrap COMM_NULL
            self._connected()

    def __enter__(self: CommT) -> CommT:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None and self._connection:
            reason = f"left the communicator with {type(error).__name__}: {error}"
            self._connection.close(reason, orderly=isinstance(error, SystemExit) and not error.code)
        self.free()

    # A copy of an MPI handle is the same communicator, and making one must not be collective.

    def __copy__(self: CommT) -> CommT:
        return self

    def __deepcopy__(self: CommT, memo: object) -> CommT:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        return _unpickle, (MPI.Intracomm(self), self._connection and self._connection.serial)

    def __repr__(self) -> str:
        return f"<sdmacoll.{type(self).__name__} object at {id(self):#x}>"

    def stats(self) -> dict[str, int]:
        """This rank's finished collectives, messages and window transfers, by their path."""
        counts = dict.fromkeys(("shm", "sdma", "ucx", "mpi"), 0)
        if self._early_calls:
            counts["mpi"] = self._early_calls.by_mpi
        if self._connection:
            gpu_path = "sdma" if self._connection.path == "shm" else self._connection.path
            counts[self._connection.path] += self._transfers.count - self._transfers.on_gpu
            counts[gpu_path] += self._transfers.on_gpu
            counts["mpi"] += self._connection.calls.by_mpi
            for calls in (self._connection.calls, self.p2p._counts):
                counts[self._connection.path] += sum(calls.routes().values()) - calls.by_gpu
                counts[gpu_path] += calls.by_gpu
        return counts

    def window(
        self, shape: Shape, dtype: DTypeLike = float, *, device: str = "cpu", signals: int = 1
    ) -> Window:
        """Collective: a zero-filled array on each rank, which any rank can write and read.

        Each rank has `signals` counters for each peer.
        """
        try:
            spec = ArraySpec.checked(shape, dtype, device)
        except Exception as error:
            self._note_refusal(error)
            raise
        timeout = self._options.timeout
        return open_window(self, self._connected(), spec, signals, timeout, self._transfers)

    def Free(self) -> None:
        """Release what sdmacoll made. A communicator that was wrapped stays its maker's."""
        self._release(MPI.Intracomm.Free)

    def free(self) -> None:
        """The same as Free, but it leaves MPI.COMM_WORLD alone."""
        if not self._is_world:
            self.Free()

    def Disconnect(self) -> None:
        """Like Free, but a handle that sdmacoll made is disconnected."""
        self._release(MPI.Intracomm.Disconnect)

    Clone = _deriving(MPI.Intracomm.Clone, may_stall=False)
    Dup = _deriving(MPI.Intracomm.Dup, may_stall=False)
    Dup_with_info = _deriving(MPI.Intracomm.Dup_with_info)
    Idup = _deriving_later(MPI.Intracomm.Idup)
    Idup_with_info = _deriving_later(MPI.Intracomm.Idup_with_info)
    Split = _deriving(MPI.Intracomm.Split, check=_check_split, may_stall=False)
    Split_type = _deriving(MPI.Intracomm.Split_type)
    Create = _deriving(MPI.Intracomm.Create)
    Create_cart = _deriving(MPI.Intracomm.Create_cart)
    Create_graph = _deriving(MPI.Intracomm.Create_graph)
    Create_dist_graph = _deriving(MPI.Intracomm.Create_dist_graph)
    Create_dist_graph_adjacent = _deriving(MPI.Intracomm.Create_dist_graph_adjacent)

    def Create_group(self, group: MPI.Group, tag: int = 0) -> MPI.Intracomm:
        """Create a communicator from a group, whose ranks alone make this call."""
        make = functools.partial(MPI.Intracomm.Create_group, self, group, tag)
        return _derive_among(self, group, self._options, make)

    @classmethod
    def Create_from_group(cls, group: MPI.Group, *args: Any, **kwargs: Any) -> MPI.Intracomm:
        """Create a communicator from a group, with the default timeout and transport."""
        make = functools.partial(MPI.Intracomm.Create_from_group, group, *args, **kwargs)
        return _derive_among(MPI.COMM_WORLD, group, Options.checked(None, "auto"), make)

    def _calls_without_set_up(self) -> Calls:
        """Set-up blocks, so until it has happened nonblocking calls go to MPI, on every rank."""
        if self._calls is None and self._early_calls is None:
            self._refuse_null()
            self._early_calls = Calls(self.rank, self.size, self._options.timeout)
            self._early_calls.is_logged = log.is_wanted()
        return cast(Calls, self._calls or self._early_calls)

    def _set_timeout(self, timeout: float) -> None:
        self._options = Options.checked(timeout, self._options.transport)
        self._connected().set_timeout(timeout, self.p2p)

    def _meet_again(self, of: str) -> AbstractContextManager[Bootstrap]:
        return rendezvous(self, self._options.timeout, of, self._connected().as_parent(self))

    def _set_up_gpu(self) -> GpuCollectives:
        connection = self._connected()
        with self._meet_again("the GPUs") as boot:
            return GpuCollectives(
                boot, connection.queues.collectives.team, connection.context(boot)
            )

    def _note_refusal(self, error: Exception) -> None:
        if self._calls:
            self._calls.note_refusal(error)

    def _refuse_null(self) -> None:
        if not self:
            raise MpiValueError(
                MPI.ERR_COMM, "the communicator is MPI.COMM_NULL, so it has no ranks"
            )

    def _connected(self) -> Connection:
        if self._connection is None:
            self._refuse_null()
            check_launcher()
            with rendezvous(self, self._options.timeout) as boot:
                self._connection = Connection.set_up(boot, self._options, self.p2p)
            remember(self, self._connection.queues.machine.processes)
            self._calls = self._connection.calls
            if self in (MPI.COMM_WORLD, MPI.COMM_SELF):
                _live[self.handle, self._connection.serial] = self
        return self._connection

    def _release(self, free_handle: Callable[[MPI.Intracomm], None]) -> None:
        if self._is_world:
            return free_handle(self)  # which MPI refuses
        is_ours = self._owns_handle and self and not MPI.Is_finalized() and not is_in_use(self)
        # Attributes' callbacks may still communicate, but Disconnect waits for the other ranks.
        frees_first = is_ours and free_handle is MPI.Intracomm.Free
        try:
            if frees_first:
                free_handle(self)
        finally:
            if self._connection:
                if not is_ours:
                    _live.pop((self.handle, self._connection.serial), None)
                self._connection.close("freed the communicator", orderly=True)
        if is_ours and not frees_first:
            free_handle(self)


class Intracomm(Comm):
    """One that the program did not ask to be a Comm. As in mpi4py, its type copies a handle."""

    __module__ = _MPI4PY

    def __new__(cls, comm: MPI.Intracomm | None = None) -> Any:
        plain = next((mpi for mpi, ours in _TOPOLOGIES if ours is cls), MPI.Intracomm)
        return super().__new__(cls) if comm is None else plain(comm)


class Cartcomm(Intracomm, MPI.Cartcomm):
    __module__ = _MPI4PY

    Sub = _deriving(MPI.Cartcomm.Sub)


class Graphcomm(Intracomm, MPI.Graphcomm):
    __module__ = _MPI4PY


class Distgraphcomm(Intracomm, MPI.Distgraphcomm):
    __module__ = _MPI4PY


_TOPOLOGIES: tuple[tuple[type, type[Comm]], ...] = (
    (MPI.Cartcomm, Cartcomm),
    (MPI.Graphcomm, Graphcomm),
    (MPI.Distgraphcomm, Distgraphcomm),
)
