"""A communicator's set-up: the ranks agree on a transport, or on leaving everything to MPI."""

import os
import warnings
from dataclasses import dataclass

from mpi4py import MPI

from .._base import settings
from .._base.bootstrap import Bootstrap
from .._base.errors import Error, MismatchError, SetupError
from .._core.calls import Calls
from .._core.collective import CollectiveExecutor
from .._core.fallback import MpiCollectives
from .._core.team import watch_finalize
from .._memory.processes import Process, meet_processes
from .._transport.sdma import connect as sdma
from .._transport.shm import connect as shm

TRANSPORTS = {"auto": shm.connect, "shm": shm.connect, "sdma": sdma.connect}
NO_UCX = "this version of sdmacoll has no UCX transport"

_LOCAL_SIZES = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE")
_MASK_BITS = 2048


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
class Machine:
    """Ranks that share memory."""

    processes: list[Process]
    crowded: bool  # they outnumber their CPUs
    executor: CollectiveExecutor


class Connection:
    """Exactly one of `machine` and `fallback` is set."""

    def __init__(self, boot: Bootstrap, options: Options) -> None:
        watch_finalize()
        self.machine: Machine | None = None
        self.fallback: MpiCollectives | None = None
        transports, timed, cpus = zip(
            *boot.share([options.transport, options.timeout is not None, _cpu_mask()]), strict=True
        )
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
            self.machine = _join_machine(boot, options, _is_crowded(cpus))
        except SetupError as error:
            if options.transport != "auto":
                raise Error(
                    f"transport {options.transport!r} is unusable: {error}. With "
                    "transport='auto', such a communicator uses MPI."
                ) from None
            if on_one_machine and boot.rank == 0:
                warnings.warn(f"sdmacoll is using MPI: {error}", RuntimeWarning, stacklevel=4)
            self.fallback = MpiCollectives(boot.comm.Dup(), options.timeout, any(timed), str(error))
        executor = self.machine.executor if self.machine else None
        self.calls = Calls(boot.rank, boot.size, executor, self.fallback)

    @property
    def path(self) -> str:
        return self.machine.executor.team.transport.name if self.machine else "mpi"

    def describe(self) -> str:
        if self.machine:
            return self.machine.executor.team.transport.describe()
        assert self.fallback
        return self.fallback.reason

    def close(self, reason: str) -> None:
        if self.machine:
            self.machine.executor.team.close(reason)
        if self.fallback:
            self.fallback.close(reason)


def is_on_one_machine(comm: MPI.Intracomm) -> bool:
    machine = comm.Split_type(MPI.COMM_TYPE_SHARED)
    size = machine.size
    machine.Free()
    return size == comm.size


def _join_machine(boot: Bootstrap, options: Options, crowded: bool) -> Machine:
    processes = meet_processes(boot)
    transport = TRANSPORTS[options.transport](boot, processes)
    executor = CollectiveExecutor(boot, processes, transport, options.timeout, crowded)
    return Machine(processes, crowded, executor)


def _cpu_mask() -> int:
    return sum({1 << cpu % _MASK_BITS for cpu in os.sched_getaffinity(0)})


def _is_crowded(cpu_masks: tuple[int, ...]) -> bool:
    union = 0
    for mask in cpu_masks:
        union |= mask
    launched = max(int(os.environ.get(name) or 0) for name in _LOCAL_SIZES)
    return len(cpu_masks) > union.bit_count() or launched > (os.cpu_count() or 1)
