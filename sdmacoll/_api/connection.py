"""A communicator's set-up: the ranks agree on a transport, or on leaving everything to MPI."""

import itertools
import os
import warnings
from dataclasses import dataclass

from mpi4py import MPI

from .._base import settings
from .._base.bootstrap import Bootstrap
from .._base.errors import Error, MismatchError, SetupError
from .._core.calls import Calls
from .._core.collective import CollectiveExecutor
from .._core.fallback.collectives import MpiCollectives
from .._core.fallback.messages import MpiMessages
from .._core.gpu.crew import Crew
from .._core.p2p.calls import PointToPoint
from .._core.p2p.channels import Channels
from .._core.p2p.messenger import Messenger
from .._core.team import watch_finalize
from .._memory.processes import Machine, meet_processes
from .._memory.segment import create_segment
from .._transport.sdma import connect as sdma
from .._transport.shm import connect as shm

TRANSPORTS = {"auto": shm.connect, "shm": shm.connect, "sdma": sdma.connect}
NO_UCX = "this version of sdmacoll has no UCX transport"

_LOCAL_SIZES = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE")
_MASK_BITS = 2048
_serials = itertools.count()


@dataclass(frozen=True)
class Options:
    timeout: float | None
    transport: str

    @classmethod
    def checked(cls, timeout: float | None, transport: str) -> "Options":
        if transport == "ucx":
            raise Error(f"{NO_UCX}; use transport='auto', which uses MPI between machines")
        if transport not in TRANSPORTS:
            raise ValueError(f"transport must be one of {list(TRANSPORTS)}, not {transport!r}")
        for setting in settings.ALL:  # a bad one should not first show in the middle of set-up
            setting.get()
        timeout = settings.TIMEOUT.get() if timeout is None else settings.check_timeout(timeout)
        if timeout == 0:
            raise ValueError("with a timeout of 0 no call could finish; None waits for ever")
        return cls(timeout, transport)


@dataclass(frozen=True)
class Lanes:
    """What carries a communicator's calls on one machine."""

    machine: Machine
    collectives: CollectiveExecutor
    messages: Messenger


class Connection:
    """Exactly one of `lanes` and `fallback` is set."""

    def __init__(self, boot: Bootstrap, options: Options, p2p: PointToPoint) -> None:
        watch_finalize()
        self.lanes: Lanes | None = None
        self.fallback: MpiCollectives | None = None
        self._crew: Crew | None = None
        ours = options.transport, options.timeout is not None, _cpu_mask(), MPI.Query_thread()
        shared = boot.share([*ours, next(_serials)])
        transports, timed, cpus, thread_levels, (self._serial, *_) = zip(*shared, strict=True)
        for rank, transport in enumerate(transports):
            if transport != transports[0]:
                raise MismatchError(
                    f"ranks disagree on the transport: rank 0 asked for {transports[0]!r} and "
                    f"rank {rank} for {transport!r}. Pass the same one on every rank."
                )
        on_one_machine = is_on_one_machine(boot.comm)  # it blocks, but all ranks are here by now
        try:
            if not on_one_machine:
                raise SetupError("the communicator spans machines")
            self.lanes = _join_machine(boot, options, _is_crowded(cpus))
        except SetupError as error:
            if options.transport != "auto":
                raise Error(
                    f"transport {options.transport!r} is unusable: {error}. With "
                    "transport='auto', such a communicator uses MPI."
                ) from None
            if on_one_machine and boot.rank == 0:
                warnings.warn(f"sdmacoll is using MPI: {error}", RuntimeWarning, stacklevel=4)
            self.fallback = MpiCollectives(boot.comm.Dup(), options.timeout, any(timed), str(error))
        no_requests = _why_no_requests(thread_levels)
        collectives = self.lanes.collectives if self.lanes else None
        self.serves_gpus = self.lanes is not None and options.transport != "shm"
        self.calls = Calls(
            boot.rank,
            boot.size,
            options.timeout,
            collectives,
            self.fallback,
            not no_requests,
            self.serves_gpus,
        )
        p2p._connect(
            boot.size,
            self.lanes.messages if self.lanes else None,
            MpiMessages(self.fallback, options.timeout) if self.fallback else None,
            no_requests,
            options.timeout,
            self.serves_gpus,
        )

    @property
    def path(self) -> str:
        return self.lanes.collectives.team.transport.name if self.lanes else "mpi"

    def describe(self) -> str:
        if self.lanes:
            return self.lanes.collectives.team.transport.describe()
        assert self.fallback
        return self.fallback.reason

    def crew(self, boot: Bootstrap) -> Crew:
        """Collective: the ranks' GPUs, with the engine that they agree on at the first call."""
        assert self.lanes
        if len(set(boot.share(self._serial))) > 1:
            raise Error(
                "two wrappers of one MPI communicator are setting up their GPUs at once, and MPI "
                "cannot tell them apart. Make their first GPU calls in turn, or use Dup()."
            )
        self._crew = self._crew or Crew(boot, self.lanes.machine)
        return self._crew

    def close(self, reason: str, orderly: bool) -> None:
        try:
            if orderly and self.calls.gpu:
                self.calls.gpu.finish()
        except BaseException as error:
            reason, orderly = f"gave up freeing the communicator with {error!r}", False
            raise
        finally:
            if self.lanes:
                self.lanes.collectives.close(reason, orderly)
                self.lanes.messages.close(reason, orderly)
            if self.fallback:
                self.fallback.close(reason)


def is_on_one_machine(comm: MPI.Intracomm) -> bool:
    machine = comm.Split_type(MPI.COMM_TYPE_SHARED)
    size = machine.size
    machine.Free()
    return size == comm.size


def _join_machine(boot: Bootstrap, options: Options, crowded: bool) -> Lanes:
    machine = Machine(boot.rank, meet_processes(boot), crowded, options.timeout)
    transport = TRANSPORTS[options.transport](boot, machine.processes)
    first, second = (
        user.part_bytes(transport, boot.size) for user in (CollectiveExecutor, Channels)
    )
    front, back = create_segment(boot, [first + second] * boot.size).split(first)
    messages = Messenger(Channels(machine, transport.sibling(), back))
    return Lanes(machine, CollectiveExecutor(machine, transport, front), messages)


def _why_no_requests(thread_levels: tuple[int, ...]) -> str | None:
    for rank, level in enumerate(thread_levels):
        if level != MPI.THREAD_MULTIPLE:
            return (
                f"Isend and Irecv need MPI_THREAD_MULTIPLE, as a thread completes their requests, "
                f"but rank {rank}'s MPI has a lower level. Leave mpi4py.rc.thread_level at "
                "'multiple', or use Send, Recv and Sendrecv."
            )
    return None


def _cpu_mask() -> int:
    return sum({1 << cpu % _MASK_BITS for cpu in os.sched_getaffinity(0)})


def _is_crowded(cpu_masks: tuple[int, ...]) -> bool:
    union = 0
    for mask in cpu_masks:
        union |= mask
    launched = max(int(os.environ.get(name) or 0) for name in _LOCAL_SIZES)
    return len(cpu_masks) > union.bit_count() or launched > (os.cpu_count() or 1)
