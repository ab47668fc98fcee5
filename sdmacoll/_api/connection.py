"""A communicator's set-up: the ranks agree on a transport."""

import os
import warnings
import weakref
from dataclasses import dataclass, replace

from mpi4py import MPI

from .._base import log, settings
from .._base.bootstrap import Bootstrap, Machines
from .._base.cpus import cpu_mask, is_oversubscribed, kernel_id
from .._base.errors import Error, MismatchError, SetupError
from .._core.dispatch.calls import Calls
from .._core.gpu.context import GpuContext
from .._core.p2p.calls import PointToPoint
from .._core.runtime.team import watch_finalize
from .._core.runtime.wait import set_own_core
from .queues import Queues, derive_queues, join_machine, join_network
from .rendezvous import Parent

TRANSPORTS = ("auto", "shm", "sdma", "ucx")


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
    def __init__(
        self,
        options: Options,
        p2p: PointToPoint,
        queues: Queues,
        machines: Machines,
        serial: int,
        no_requests: str | None,
        is_logged: bool,
    ) -> None:
        """All ranks have the same `serial`. `no_requests` is why there can be no thread for any."""
        self.queues, self.machines, self.serial = queues, machines, serial
        self._options, self._no_requests, self._children = options, no_requests, 0
        self._context: GpuContext | None = None
        team, timeout = queues.collectives.team, options.timeout
        self.path = team.transport.name
        # The GPU's proxy thread calls the network.
        gpus = options.transport != "shm" and not (no_requests and self.path == "mpi")
        self.serves_gpus = gpus
        self.calls = Calls(team.rank, team.size, timeout, queues.collectives, not no_requests, gpus)
        self.calls.is_logged = p2p._counts.is_logged = is_logged
        p2p._connect(queues.messages, no_requests, timeout, gpus)
        queues.messages.team.connection = weakref.ref(self)
        if is_logged:
            log.write(
                team.rank,
                f"a communicator of {team.size} ranks, {len(queues.machine.on_node_ranks())} of "
                "them on this machine"
                f"{', who outnumber its CPUs' * queues.machine.oversubscribed}, uses "
                f"{self.path}: {self.describe()}",
            )

    @classmethod
    def set_up(cls, boot: Bootstrap, options: Options, p2p: PointToPoint) -> "Connection":
        """Collective."""
        watch_finalize()
        ours = options.transport, (os.getpid(), cpu_mask()), MPI.Query_thread()
        shared = boot.share([*ours, kernel_id(), boot.random_id()])
        transports, cpus, thread_levels, kernels, (serial, *_) = zip(*shared, strict=True)
        for rank, transport in enumerate(transports):
            if transport != transports[0]:
                raise MismatchError(
                    f"ranks disagree on the transport: rank 0 asked for {transports[0]!r} and "
                    f"rank {rank} for {transport!r}. Pass the same one on every rank."
                )
        machines = boot.machines()
        here = next(ranks for ranks in machines if boot.rank in ranks)
        beside = {rank for rank, kernel in enumerate(kernels) if kernel == kernels[boot.rank]}
        oversubscribed = is_oversubscribed(
            dict(cpus[rank] for rank in here), [cpus[rank][1] for rank in beside - set(here)]
        )
        set_own_core(not oversubscribed)
        verdicts = boot.share(oversubscribed)  # plans depend on it, so a machine's ranks must agree
        oversubscribed = any(verdicts[rank] for rank in here)
        queues, machines = _join(boot, options, machines, oversubscribed)
        no_requests = _why_no_requests(thread_levels)
        return cls(options, p2p, queues, machines, serial, no_requests, log.is_wanted())

    def derive(self, members: list[int], p2p: PointToPoint | None) -> "Connection | None":
        """Collective, through our own queues. `members` are the ranks here of the new communicator
        that this rank is in, if any."""
        self._children += 1
        serial = hash((self.serial, self._children, *members[:1]))
        machines = _among(self.machines, members)
        is_on_node = len(machines) == 1 and self._options.transport != "ucx"
        queues = derive_queues(self.queues, self.calls, members, machines, is_on_node, serial)
        if queues is None or p2p is None:
            return None
        logs = self.calls.is_logged
        return Connection(self._options, p2p, queues, machines, serial, self._no_requests, logs)

    def set_timeout(self, timeout: float, p2p: PointToPoint) -> None:
        self._options = replace(self._options, timeout=timeout)
        for queue in (self.queues.collectives, self.queues.messages):
            queue.team.set_timeout(timeout)
        self.calls.set_timeout(timeout)
        p2p._connect(self.queues.messages, self._no_requests, timeout, self.serves_gpus)

    def as_parent(self, comm: MPI.Intracomm) -> Parent:
        return Parent(comm, self.queues.collectives.team)

    def describe(self) -> str:
        return self.queues.collectives.team.transport.describe()

    def context(self, boot: Bootstrap) -> GpuContext:
        """Collective: the ranks' GPUs, with the engine that they agree on at the first call."""
        if len(set(boot.share(self.serial))) > 1:
            raise Error(
                "two wrappers of one MPI communicator are setting up their GPUs at once, and MPI "
                "cannot tell them apart. Make their first GPU calls in turn, or use Dup()."
            )
        self._context = self._context or GpuContext(boot, self.queues.machine)
        return self._context

    def close(self, reason: str, orderly: bool) -> None:
        try:
            if orderly and self.calls.gpu:
                self.calls.finish_on_gpu()
        except BaseException as error:
            reason, orderly = f"gave up freeing the communicator with {error!r}", False
            raise
        finally:
            self.queues.collectives.close(reason, orderly)
            self.queues.messages.close(reason, orderly)


def _join(
    boot: Bootstrap, options: Options, machines: Machines, oversubscribed: bool
) -> tuple[Queues, Machines]:
    """Ranks that cannot share memory each count as a machine."""
    transport, timeout = options.transport, options.timeout
    alone = [[rank] for rank in range(boot.size)]
    try:
        if transport == "ucx":
            return join_network(boot, alone, oversubscribed, timeout, demands_ucx=True), alone
        if len(machines) == 1:
            return join_machine(boot, transport, oversubscribed, timeout), machines
        if transport != "auto":
            raise SetupError("the communicator spans machines")
        return join_network(boot, machines, oversubscribed, timeout), machines
    except SetupError as error:
        if transport != "auto":
            raise Error(
                f"transport {transport!r} is unusable: {error}. With transport='auto', a "
                "communicator uses the best that works."
            ) from None
        queues = join_network(boot, alone, oversubscribed, timeout)
        if boot.rank == 0:
            warnings.warn(f"sdmacoll shares no memory: {error}", RuntimeWarning, stacklevel=5)
        return queues, alone


def _among(machines: Machines, members: list[int]) -> Machines:
    """Those of a communicator whose ranks are `members` of this one."""
    if len(machines) == 1:
        return [list(range(len(members)))]
    numbers = {rank: number for number, ranks in enumerate(machines) for rank in ranks}
    found: dict[int, list[int]] = {}
    for rank, member in enumerate(members):
        found.setdefault(numbers[member], []).append(rank)
    return list(found.values())


def _why_no_requests(thread_levels: tuple[int, ...]) -> str | None:
    for rank, level in enumerate(thread_levels):
        if level != MPI.THREAD_MULTIPLE:
            return (
                f"Isend and Irecv need MPI_THREAD_MULTIPLE, as a thread completes their requests, "
                f"but rank {rank}'s MPI has a lower level. Leave mpi4py.rc.thread_level at "
                "'multiple', or use Send, Recv and Sendrecv."
            )
    return None
