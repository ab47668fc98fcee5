"""Brings the ranks of an MPI communicator together for set-up, and notices those that go."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from mpi4py import MPI

from .._base.blocking import Testable, Wait, call_blocking, is_in_use, uses_thread
from .._base.bootstrap import Bootstrap
from .._base.errors import Error
from .._base.installation import launcher_mismatch
from .._core.team import Team, ending_of
from .._core.wait import wait_request, wait_until
from .._memory.processes import Process

T = TypeVar("T")

_LOOK_EVERY = 0.1
_FIRST_LOOK = 0.3  # since asking a far rank connects to it
_SIGHTINGS = 5  # a rank may have gone after doing its part, which is then still on its way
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
) -> Iterator[Bootstrap]:
    """Collective. Each set-up has a duplicate of its own, so it meets neither the user's messages
    nor those of a set-up that was given up on, and it keeps none of MPI's few contexts."""
    wait = partial(_wait, comm, timeout, of, parent)
    with _explaining_mpi():
        private = duplicate(comm, partial(wait, has_joined=False))
        try:
            yield Bootstrap(private, wait)
        except (KeyboardInterrupt, SystemExit) as error:
            _give_up(parent, error)
            raise
        finally:
            if not is_in_use(private):
                private.Free()


def duplicate(comm: MPI.Intracomm, wait: Wait) -> MPI.Intracomm:
    """Collective. Unlike a Dup, an Idup that is given up on leaves `comm` usable.

    MPICH ends an Idup with a blocking broadcast, inside whichever call happens to make progress.
    So a thread tests the request.
    """
    made, request = MPI.Intracomm(comm).Idup()
    if MPI.get_vendor()[0] == "Open MPI" or not uses_thread(comm):
        wait(request)
        return made
    given_up = threading.Event()

    def finish() -> None:  # the timeout and the warning are left to `wait`
        wait_until(lambda: given_up.is_set() or request.Test(), "", sys.float_info.max)

    call_blocking(comm, finish, wait, stop=given_up.set)
    return made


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


def _all_follow(comm: MPI.Intracomm) -> bool:
    """Whether the call has failed on all ranks, which so are still in step."""
    request, deadline = comm.Ibarrier(), time.monotonic() + _FOLLOWING
    with suppress(Error):
        while time.monotonic() < deadline:
            if request.Test():
                return True
            time.sleep(_LOOK_EVERY / 10)
    return False


def _wait(
    comm: MPI.Intracomm,
    timeout: float | None,
    of: str,
    parent: Parent | None,
    request: Testable,
    has_joined: bool = True,
) -> None:
    def find_loss() -> Error | None:
        if parent and (failure := _failure(comm, parent, doing)) is not None:
            return failure
        # Once it has joined, a rank that ends may well have finished.
        return None if has_joined else _ending(comm, doing)

    doing = f"sdmacoll's set-up of {of} on rank {comm.rank}"
    need = "finish a step of it" if has_joined else "join it, and MPI does not say which have"
    what = f"{doing} is waiting for all {comm.size} ranks to {need}"
    try:
        wait_request(request, what, timeout, _Lookout(find_loss))
    except BaseException as error:
        _give_up(parent, error)
        raise


def _give_up(parent: Parent | None, error: BaseException) -> None:
    if parent:
        parent.team.give_up(error)


@contextmanager
def _explaining_mpi() -> Iterator[None]:
    """When Idup finds no context left, MPICH says only "Other MPI error"."""
    try:
        yield
    except Error:
        raise
    except MPI.Exception as error:
        raise Error(
            f"MPI failed in sdmacoll's set-up: {str(error).splitlines()[-1]}. The usual cause is "
            "that it has no communicators left (MPICH has 2048, and set-up borrows up to 4); call "
            "Free on those that are no longer used"
        ) from error


def remember(comm: MPI.Intracomm, processes: list[Process]) -> None:
    """So that a later set-up can tell that one of them has ended."""
    for rank, process in zip(_ranks_in(MPI.COMM_WORLD, comm), processes, strict=True):
        if rank != MPI.UNDEFINED and (process.heap or rank not in _met):
            _met[rank] = process


def check_launcher() -> None:
    if problem := launcher_mismatch(MPI.COMM_WORLD.size, MPI.get_vendor()[0]):
        raise Error(problem)


class _Lookout:
    def __init__(self, find_loss: Callable[[], Error | None]) -> None:
        self._find_loss = find_loss
        self._due, self._sightings = time.monotonic() + _FIRST_LOOK, 0

    def __call__(self) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _LOOK_EVERY
        if (loss := self._find_loss()) is not None:
            self._sightings += 1
            if self._sightings == _SIGHTINGS:
                raise loss


def _failure(comm: MPI.Intracomm, parent: Parent, doing: str) -> Error | None:
    for rank, peer in enumerate(_ranks_in(parent.comm, comm)):
        is_watched = _is_watched(comm, rank, parent.team.processes[peer])
        if is_watched and (failure := parent.team.failure_of(peer, doing)) is not None:
            return failure
    return None


def _ending(comm: MPI.Intracomm, doing: str) -> Error | None:
    for rank, process in enumerate(map(_met.get, _ranks_in(MPI.COMM_WORLD, comm))):
        if process is None or not _is_watched(comm, rank, process):
            continue
        if (ending := ending_of(process, rank, doing)) is not None:
            return ending
    return None


def _is_watched(comm: MPI.Intracomm, rank: int, process: Process) -> bool:
    """Of far ranks only the neighbours are, and the news of a loss passes on from those."""
    distance = abs(rank - comm.rank)
    return distance > 0 and (process.heap is not None or distance in (1, comm.size - 1))


def _ranks_in(whole: MPI.Intracomm, part: MPI.Intracomm) -> list[int]:
    groups = part.Get_group(), whole.Get_group()
    try:
        return groups[0].Translate_ranks(None, groups[1])
    finally:
        for group in groups:
            group.Free()
