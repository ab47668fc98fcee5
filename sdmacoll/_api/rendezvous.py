"""Brings the ranks of an MPI communicator together for set-up, and notices those that go."""

import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar, cast

from mpi4py import MPI

from .._base import lifecycle
from .._base.blocking import Testable, Wait, call_blocking, is_in_use, uses_thread
from .._base.errors import Error, PeerLostError, TimeoutError
from .._base.launchers import launcher_mismatch
from .._base.mpi_bootstrap import MpiBootstrap, ranks_in
from .._core.runtime.team import Team, ending_of
from .._core.runtime.wait import wait_request
from .._memory.processes import Process

T = TypeVar("T")
Members = MPI.Intracomm | MPI.Group

_FOLLOWING = 1.0  # seconds, for ranks that have just met

_met: dict[int, Process] = {}  # by rank in COMM_WORLD


@dataclass(frozen=True)
class Parent:
    """A communicator through which all ranks have just agreed to enter the set-up."""

    comm: MPI.Intracomm
    team: Team


@contextmanager
def rendezvous(
    comm: MPI.Intracomm,
    timeout: float | None,
    of: str = "a communicator",
    parent: Parent | None = None,
) -> Iterator[MpiBootstrap]:
    """Collective. Each set-up has a duplicate of its own, so it meets neither the user's messages
    nor those of a set-up that was given up on, and it keeps none of MPI's few contexts."""
    wait = partial(_wait, comm, timeout, of, parent)
    with _explaining_mpi():
        if parent is None:
            meet(comm, timeout, partial(wait, has_joined=False))
        private = duplicate(comm, partial(wait, has_joined=False))
        try:
            yield MpiBootstrap(private, wait)
        except (KeyboardInterrupt, SystemExit) as error:
            _give_up(parent, error)
            raise
        finally:
            if not is_in_use(private):
                private.Free()


def meet(comm: MPI.Intracomm, timeout: float | None, wait: Wait) -> None:
    """Collective. Ranks may then make a blocking call. If one gives up, `comm` stays usable: it has
    still started both steps, and so tells a latecomer."""
    raw, news = MPI.Intracomm(comm), array("d", [-1, 0])  # a rank that gave up, and its timeout
    try:
        wait(raw.Ibarrier())
    except BaseException as error:
        news[0], news[1] = comm.rank, (isinstance(error, TimeoutError) and timeout) or 0
        lifecycle.keep(raw.Iallreduce(MPI.IN_PLACE, news, MPI.MAX))
        raise
    wait(raw.Iallreduce(MPI.IN_PLACE, news, MPI.MAX))
    what = f"sdmacoll's set-up was waiting for all {comm.size} ranks to join it"
    if news[1]:
        raise TimeoutError(
            f"rank {news[0]:g} timed out after {news[1]:g} s: {what}. All may try again."
        )
    if news[0] >= 0:
        raise PeerLostError(f"rank {news[0]:g} gave up while {what}. Look in its output for why.")


def duplicate(comm: MPI.Intracomm, wait: Wait) -> MPI.Intracomm:
    """Collective, among ranks that have met. A Dup would run the program's attribute callbacks."""
    split = partial(MPI.Intracomm(comm).Split, 0, comm.rank)
    return cast(MPI.Intracomm, call_blocking(comm, split, wait))


def derive(
    comm: MPI.Intracomm, timeout: float | None, parent: Parent | None, make: Callable[[], T]
) -> T:
    """Collective. `make` is one of MPI's constructors, which all ranks have agreed to call."""
    try:
        return call_blocking(comm, make, partial(_wait, comm, timeout, "a communicator", parent))
    except Error:
        raise
    except Exception as error:  # a bad argument, so the other ranks may be left inside MPI
        if parent and uses_thread(comm) and not _all_follow(parent.comm):
            _give_up(parent, error)
        raise


def derive_among(
    comm: MPI.Intracomm, group: MPI.Group, timeout: float | None, make: Callable[[], T]
) -> T:
    """Likewise for a constructor that only the group's ranks call, so that none has agreed to."""
    if not isinstance(group, MPI.Group) or not group or group.rank == MPI.UNDEFINED:
        return make()  # which returns or raises at once
    wait = partial(_wait, group, timeout, "a communicator", None, has_joined=False)
    return call_blocking(comm, make, wait)


def _all_follow(comm: MPI.Intracomm) -> bool:
    """Whether the call has failed on all ranks, which so are still in step."""
    request, deadline = comm.Ibarrier(), time.monotonic() + _FOLLOWING
    with suppress(Error):
        while time.monotonic() < deadline:
            if request.Test():
                return True
            time.sleep(_FOLLOWING / 100)
    return False


def _wait(
    members: Members,
    timeout: float | None,
    of: str,
    parent: Parent | None,
    request: Testable,
    has_joined: bool = True,
) -> None:
    def find_loss() -> Error | None:
        if parent and (failure := _failure(members, parent, doing)) is not None:
            return failure
        # Once it has joined, a rank that ends may well have finished.
        return None if has_joined else _ending(members, doing)

    doing = f"sdmacoll's set-up of {of} on rank {members.rank}"
    need = "finish a step of it" if has_joined else "join it, and MPI does not say which have"
    what = f"{doing} is waiting for all {members.size} ranks to {need}"
    try:
        wait_request(request, what, timeout, find_loss)
    except BaseException as error:
        _give_up(parent, error)
        raise


def _give_up(parent: Parent | None, error: BaseException) -> None:
    if parent:
        parent.team.give_up(error)


@contextmanager
def _explaining_mpi() -> Iterator[None]:
    """When it finds no context left, MPICH may say only "Other MPI error"."""
    try:
        yield
    except Error:
        raise
    except MPI.Exception as error:
        raise Error(
            f"MPI failed in sdmacoll's set-up: {str(error).splitlines()[-1]}. One cause is "
            "that it has no communicators left (MPICH has 2048, and set-up borrows up to 4); call "
            "Free on those that are no longer used"
        ) from error


def remember(comm: MPI.Intracomm, processes: list[Process]) -> None:
    """So that a later set-up can tell that one of them has ended."""
    for rank, process in zip(ranks_in(MPI.COMM_WORLD, comm), processes, strict=True):
        if rank != MPI.UNDEFINED and (process.heap or rank not in _met):
            _met[rank] = process


def check_launcher() -> None:
    if problem := launcher_mismatch(MPI.COMM_WORLD.size, MPI.get_vendor()[0]):
        raise Error(problem)


def _failure(members: Members, parent: Parent, doing: str) -> Error | None:
    for rank, peer in enumerate(ranks_in(parent.comm, members)):
        is_watched = _is_watched(members, rank, parent.team.processes[peer])
        if is_watched and (failure := parent.team.failure_of(peer, doing)) is not None:
            return failure
    return None


def _ending(members: Members, doing: str) -> Error | None:
    for rank, process in enumerate(map(_met.get, ranks_in(MPI.COMM_WORLD, members))):
        if process is None or not _is_watched(members, rank, process):
            continue
        if (ending := ending_of(process, rank, doing)) is not None:
            return ending
    return None


def _is_watched(members: Members, rank: int, process: Process) -> bool:
    """Of off-node ranks only neighbours are watched, and news of a loss passes on from those."""
    distance = abs(rank - members.rank)
    return distance > 0 and (process.heap is not None or distance in (1, members.size - 1))
