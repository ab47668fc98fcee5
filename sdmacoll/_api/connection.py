"""A communicator's set-up: the ranks agree on a transport, or on leaving everything to MPI."""

import itertools
import warnings
from dataclasses import dataclass

from mpi4py import MPI

from .._base import log, settings
from .._base.bootstrap import Bootstrap
from .._base.cpus import cpu_mask, is_oversubscribed
from .._base.errors import Error, MismatchError, SetupError
from .._base.machines import Machines, machines_of
from .._core.calls import Calls
from .._core.explain import link_collectives
from .._core.fallback.collectives import MpiCollectives
from .._core.fallback.messages import MpiMessages
from .._core.fallback.notices import Notices
from .._core.gpu.crew import Crew
from .._core.p2p.calls import PointToPoint
from .._core.team import watch_finalize
from .._core.wait import set_own_core
from .lanes import Lanes, join_machine, join_network
from .rendezvous import Parent, remember

TRANSPORTS = ("auto", "shm", "sdma", "ucx")

_serials = itertools.count()


@dataclass(frozen=True)
class Options:
    timeout: float | None
    transport: str

    @classmethod
    def checked(cls, timeout: float | None, transport: str) -> "Options":
        if transport not in TRANSPORTS:
            raise ValueError(f"transport must be one of {list(TRANSPORTS)}, not {transport!r}")
        for setting in settings.ALL:  # a bad one should not first show in the middle of set-up
            setting.get()
        timeout = settings.TIMEOUT.get() if timeout is None else settings.check_timeout(timeout)
        if timeout == 0:
            raise ValueError("with a timeout of 0 no call could finish; None waits for ever")
        return cls(timeout, transport)


class Connection:
    """Exactly one of `lanes` and `fallback` is set."""

    def __init__(self, boot: Bootstrap, options: Options, p2p: PointToPoint) -> None:
        watch_finalize()
        self.lanes: Lanes | None = None
        self.fallback: MpiCollectives | None = None
        self._crew: Crew | None = None
        ours = options.transport, (MPI.COMM_WORLD.rank, cpu_mask()), MPI.Query_thread()
        shared = boot.share([*ours, next(_serials)])
        transports, cpus, thread_levels, (self.serial, *_) = zip(*shared, strict=True)
        for rank, transport in enumerate(transports):
            if transport != transports[0]:
                raise MismatchError(
                    f"ranks disagree on the transport: rank 0 asked for {transports[0]!r} and "
                    f"rank {rank} for {transport!r}. Pass the same one on every rank."
                )
        self.machines = boot.blocking(machines_of)
        here = next(ranks for ranks in self.machines if boot.rank in ranks)
        crowded = is_oversubscribed(dict(cpus[rank] for rank in here))
        set_own_core(not crowded)
        if options.transport == "ucx":
            self.machines = [[rank] for rank in range(boot.size)]
        try:
            self.lanes = _join(boot, options, self.machines, crowded)
        except SetupError as error:
            if options.transport != "auto":
                raise Error(
                    f"transport {options.transport!r} is unusable: {error}. With "
                    "transport='auto', a communicator uses the best that works."
                ) from None
            if is_on_one_machine(self.machines) and boot.rank == 0:
                warnings.warn(f"sdmacoll is using MPI: {error}", RuntimeWarning, stacklevel=4)
            own = boot.blocking(MPI.Intracomm.Dup)
            self.fallback = MpiCollectives(
                own, options.timeout, self.machines, Notices(boot), str(error)
            )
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
        self.calls.machines = self.machines
        p2p._connect(
            boot.size,
            self.lanes.messages if self.lanes else None,
            MpiMessages(self.fallback, options.timeout) if self.fallback else None,
            no_requests,
            options.timeout,
            self.serves_gpus,
        )
        if self.lanes:
            remember(boot.comm, self.lanes.machine.processes)
            link_collectives(self.lanes.messages.team, self.whereabouts)
        self.calls.is_logged = p2p._counts.is_logged = log.is_wanted()
        if self.calls.is_logged:
            log.write(
                boot.rank,
                f"a communicator of {boot.size} ranks, {len(here)} of them on this machine"
                f"{', who outnumber its CPUs' * crowded}, uses {self.path}: {self.describe()}",
            )

    def whereabouts(self, peer: int) -> str:
        return self.calls.whereabouts(peer)

    def as_parent(self, comm: MPI.Intracomm) -> Parent:
        if self.lanes:
            return Parent.of_team(comm, self.lanes.collectives.team)
        assert self.fallback
        return Parent.through_mpi(comm, self.fallback)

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
        if len(set(boot.share(self.serial))) > 1:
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
                self.fallback.close(reason, orderly)


def is_on_one_machine(machines: Machines) -> bool:
    return len(machines) == 1


def _join(boot: Bootstrap, options: Options, machines: Machines, crowded: bool) -> Lanes:
    if options.transport != "ucx" and is_on_one_machine(machines):
        return join_machine(boot, options.transport, crowded, options.timeout)
    if options.transport in ("shm", "sdma"):
        raise SetupError("the communicator spans machines")
    return join_network(boot, machines, crowded, options.timeout)


def _why_no_requests(thread_levels: tuple[int, ...]) -> str | None:
    for rank, level in enumerate(thread_levels):
        if level != MPI.THREAD_MULTIPLE:
            return (
                f"Isend and Irecv need MPI_THREAD_MULTIPLE, as a thread completes their requests, "
                f"but rank {rank}'s MPI has a lower level. Leave mpi4py.rc.thread_level at "
                "'multiple', or use Send, Recv and Sendrecv."
            )
    return None
